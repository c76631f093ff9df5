"""Makes a pattern of an event that was one token, and applies the events that repeat it.

A dialect names the JSON keys whose values may vary. A pattern is made only from an event whose
whole effect was to add the varying text to one choice, so a matching event can skip the parser. An
event that differs in any other way does not match, and the dialect parses it as usual.
"""

import re
from array import array
from itertools import chain
from operator import sub

import msgspec
from msgspec import Struct

from workers.dialects.reply import Reply
from workers.transport.repeats import COUNT, TEXT, VARYING, WORD, Run

_MOST_EVENT_BYTES = 4096
_MOST_COUNT = 2**31 - 1
_decode_texts = msgspec.json.Decoder(list[str]).decode
_reserved = re.compile(rb"[\0-\4]").search


class Pattern(Struct, gc=False):
    framed: bytes
    choice: int
    is_answer: bool
    # For each count in the event, its excess over the choice's output tokens. One of them is 0.
    leads: list[int]


class Varying:
    """The keys of a dialect's token events that may vary, each with a kind from repeats.py."""

    def __init__(self, **kinds: bytes) -> None:
        self._kinds = {key.encode(): kind for key, kind in kinds.items()}
        self._keys = re.compile(rb'"(%b)": ?("?)' % b"|".join(self._kinds))

    def learn(self, event: bytes, reply: Reply) -> Pattern | None:
        """`event` is the last that `reply` had, and it added one chunk and nothing else."""
        index = reply.chunk_choice[-1]
        choice, (answer, other) = reply.choices[index], reply.last_output
        if bool(answer) == bool(other) or choice.finish_reason or len(event) > _MOST_EVENT_BYTES:
            return None
        parts, kept, at = list[bytes](), {TEXT: list[bytes](), COUNT: list[bytes]()}, 0
        for key in self._keys.finditer(event):
            kind = self._kinds[key[1]]
            value = VARYING[kind].match(event, key.end())
            if value and key.start() >= at and bool(key[2]) == (kind in (TEXT, WORD)):
                parts += event[at : key.end()], kind
                kept.get(kind, []).append(value[0])
                at = value.end()
        leads = [int(count) - (choice.tokens or 0) for count in kept[COUNT]]
        counts_agree = not leads if choice.tokens is None else 0 in leads
        texts = {_joined(each + b'","') for each in kept[TEXT]}
        if texts != {answer or other} or not counts_agree or _reserved(event):
            return None
        return Pattern(b"".join([*parts, event[at:]]), index, bool(answer), leads)


def apply(pattern: Pattern, run: Run, reply: Reply) -> bool:
    """Returns False, having changed nothing, if the dialect must read these events after all."""
    choice, leads, counts = reply.choices[pattern.choice], pattern.leads, run.counts
    if not (text := _joined(run.texts)):
        return False
    if leads:
        tokens = counts[leads.index(0) :: len(leads)]
        steps = list(map(sub, tokens, chain([choice.credited], tokens)))
        in_step = (
            set(map(sub, counts[n :: len(leads)], tokens)) == {lead} for n, lead in enumerate(leads)
        )
        if min(steps) < 1 or tokens[-1] + max(leads) > _MOST_COUNT or not all(in_step):
            return False
        reply.chunk_tokens.fromlist(steps)
        choice.tokens = choice.credited = tokens[-1]
    reply.chunk_ns += run.times_ns
    reply.chunk_choice += array("h", [pattern.choice]) * len(run.times_ns)
    (choice.answer if pattern.is_answer else choice.other).extend(text.encode())
    reply.now_ns = run.times_ns[-1]
    return True


def _joined(written: bytes) -> str:
    """The decoded texts of a `Run` as one string, or "" if any is not strict JSON."""
    try:
        if b"\\" not in written:
            return written.decode().replace('","', "")
        return "".join(_decode_texts(b'["%b"]' % written))
    except ValueError:
        return ""
