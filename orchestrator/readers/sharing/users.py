"""The users of a trace, and how much of each prompt its user shares with another.

A named session is one user's. Where a trace names none, a user's later turn shows only as a prompt that
begins with the whole of an earlier one. A system prompt can look the same, when somebody's question was
too short to fill a block after it. The two differ in how they go on: a conversation in one way, or a
few if a turn was tried again, and a system prompt in as many ways as it has users.

A later turn need not begin with all of the one before, as when retrieved context is put into the last
message only. So a context that a few users have, and nobody else, is taken for one user's own.
"""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orchestrator.prompts.draws import mean_length
from orchestrator.prompts.graphs import timeline_s
from orchestrator.readers.entry import Entry
from orchestrator.readers.sharing import keys
from orchestrator.readers.sharing.sorting import (
    Ints,
    common_bytes,
    in_order,
    shared_with_earlier,
    shared_with_others,
)
from orchestrator.scenario.schema import Source
from workers.model.session import Step

# How often a prompt may go on in a second way and still be one user's: a first turn, and a later one.
_FORKS_OF_FIRST, _FORKS_OF_LATER = 1, 7
# A context is one user's if it adds so many tokens to what others have too, and so few seem to have
# it. With more than this share of a trace's prompts, it is a common opening.
_OWN_TOKENS, _FEW_USERS, _OWN_SHARE = 32, 3, 1 / 3
_CHARS_A_TOKEN = 4
_OWN_BYTES = 8  # of a key; fewer may be only the start of two unlike ids
# What is known of a prompt.
_NAMED, _OPENS, _GENERATED, _HAS_CONTENT, _ONE_OF_SEVERAL = 1, 2, 4, 8, 16


@dataclass(frozen=True)
class Users:
    """A prompt is a step that continues no other. Prompts are numbered in the order of their rows."""

    of_row: Ints  # numbered in the order of their first rows
    first_prompts: Ints  # of each row, and then the number of prompts
    # By prompt, in bytes of its key:
    shared: Ints  # what it has in common with another user
    repeated: Ints  # and with an earlier prompt
    order: Ints  # the prompts, sorted by their keys
    common: Ints  # in that order, what each has in common with the one before
    # By row:
    pauses_s: NDArray[np.float32]  # how long it lasts, if its answers take no time
    # An estimate of what it makes a server do, with its cached prefixes taken out.
    prompt_tokens: NDArray[np.float64]
    output_tokens: NDArray[np.float32]

    @property
    def count(self) -> int:
        return int(self.of_row.max()) + 1

    def cached(self, first_sent: Ints) -> Ints:
        """What each prompt has in common with any sent before it, given the rows' places in a plan."""
        places = np.repeat(first_sent, np.diff(self.first_prompts))
        return _shared_with_earlier(
            self.order, self.common, places.argsort(kind="stable").argsort()
        )


class _Prompts:
    """What the pass over the rows keeps of them."""

    def __init__(self, source: Source) -> None:
        self._fixed = mean_length(source.output_tokens) if source.output_tokens else 0
        self.firsts, self.sizes, self.tokens, self.flags = array("q"), array("q"), array("q"), b""
        self.pauses_s, self.added_tokens, self.output_tokens = array("f"), array("f"), array("f")

    def keys(self, entries: Iterable[Entry]) -> Iterator[bytes]:
        flags = bytearray()
        for entry in entries:
            steps, added, output = entry.steps, 0, 0.0
            self.firsts.append(len(flags))
            self.pauses_s.append(max(timeline_s(steps, 0))[0] if steps[1:] else steps[0].pause_s)
            for step, reply in zip(steps, entry.replies, strict=True):
                replied = 0 if step.output_tokens else len(reply or "") / _CHARS_A_TOKEN
                output += self._fixed or replied or step.expected_tokens
                key = keys.key_of(step)
                tokens = step.input_tokens or len(key) // _CHARS_A_TOKEN
                if step.continues is not None:
                    added += tokens
                    continue
                flags.append(_flags(entry, step))
                self.sizes.append(len(key))
                self.tokens.append(tokens)
                yield key
            self.added_tokens.append(added)
            self.output_tokens.append(output)
        self.firsts.append(len(flags))
        self.flags = bytes(flags)


def _flags(entry: Entry, step: Step) -> int:
    named, opens = entry.recorded_session or len(entry.steps) > 1, step is entry.steps[0]
    flags = named * _NAMED | opens * _OPENS | step.generated * _GENERATED
    return flags | keys.has_content(step) * _HAS_CONTENT | (len(entry.steps) > 1) * _ONE_OF_SEVERAL


def users_of(entries: Iterable[Entry], source: Source) -> Users:
    """`entries` are in the order of their times."""
    prompts = _Prompts(source)
    order, common, extended = _sorted(prompts, entries)
    firsts, sizes = np.asarray(prompts.firsts), np.asarray(prompts.sizes)
    rows = np.repeat(np.arange(len(firsts) - 1), np.diff(firsts))
    repeated = _shared_with_earlier(order, common, np.arange(len(order)))

    roots = np.arange(len(firsts) - 1)
    for later, earlier in _turns(prompts, extended, repeated < sizes):
        roots[rows[later]] = roots[rows[earlier]]
    roots = _joined(roots, _own_contexts(prompts, order, common, roots[rows[order]]))
    of_row, shared = np.unique(roots, return_inverse=True)[1], np.empty_like(order)
    shared[order] = shared_with_others(common, of_row[rows[order]])

    fresh = np.asarray(prompts.tokens) * (1 - repeated / sizes.clip(1))
    prompt_tokens = np.bincount(rows, fresh, len(roots)) + np.asarray(prompts.added_tokens)
    work = np.asarray(prompts.pauses_s), prompt_tokens, np.asarray(prompts.output_tokens)
    return Users(of_row, firsts, shared, repeated, order, common, *work)


def _sorted(prompts: _Prompts, entries: Iterable[Entry]) -> tuple[Ints, Ints, Ints]:
    """The order, what neighbours share, and the longest earlier prompt that each begins with, or -1."""
    order, common, extended, before = array("q"), array("q"), array("q"), b""
    stack: list[tuple[int, int]] = []  # the first prompt with each key that begins this one
    for key, number in in_order(prompts.keys(entries)):
        reach = common_bytes(before, key)
        while stack and stack[-1][0] > reach:
            stack.pop()
        found, is_text = -1, not prompts.flags[number] & _GENERATED
        for size, other in reversed(stack):
            # "Question 10" is no later turn of "Question 1".
            in_a_word = is_text and size < len(key) and key[size - 1 : size + 1].isalnum()
            if other < number and not in_a_word:
                found = other
                break
        if prompts.flags[number] & _HAS_CONTENT and not (stack and stack[-1][0] == len(key)):
            stack.append((len(key), number))
        order.append(number)
        common.append(reach)
        extended.append(found)
        before = key
    by_number = np.empty(len(order), np.int64)
    by_number[order] = extended
    return np.asarray(order), np.asarray(common), by_number


def _turns(
    prompts: _Prompts, extended: Ints, novel: NDArray[np.bool_]
) -> Iterator[tuple[int, int]]:
    """Each prompt that opens a row and is a later turn, with the prompt that it follows, in order.

    A prompt that had nothing `novel` in it is no conversation yet.
    """
    flags, sizes = np.frombuffer(prompts.flags, np.uint8), np.asarray(prompts.sizes)
    tokens, same = np.asarray(prompts.tokens), sizes == sizes[extended]
    # Only longer text shows that a named session is another's next turn.
    apart = (flags & _NAMED > 0) & ((flags & _GENERATED > 0) | same)
    later = np.flatnonzero((extended >= 0) & novel[extended] & (flags & _OPENS > 0) & ~apart)

    # Turns too short to fill a block may come first, each longer than the last. Then one goes past it.
    turns = later[extended[later].argsort(kind="stable")]
    before = np.where(np.diff(extended[turns], prepend=-1) != 0, extended[turns], np.roll(turns, 1))
    follows = (sizes[before] == sizes[extended[turns]]) & (
        ~same[turns] | (tokens[turns] > tokens[before])
    )
    forks = np.bincount(extended[turns[~follows]], minlength=len(sizes))
    is_later = bytearray(len(sizes))
    unanswered: dict[int, list[int]] = {}  # the uses of a common prompt that no turn follows yet
    for number, earlier in zip(later.data, extended[later].data, strict=True):
        if forks[earlier] <= (_FORKS_OF_LATER if is_later[earlier] else _FORKS_OF_FIRST):
            is_later[number] = True
            yield number, earlier
        elif not flags[earlier] & _GENERATED:
            # Many users sent this very text, such as "hi". Each turn after it is one of theirs.
            uses = unanswered.setdefault(earlier, [earlier])
            if same[number]:
                uses.append(number)
                uses = unanswered.get(int(extended[earlier]), [])
            if uses:
                is_later[number] = True
                yield number, uses.pop()


def _own_contexts(prompts: _Prompts, order: Ints, common: Ints, owners: Ints) -> Iterator[set[int]]:
    """Each set of users that are one, but for sessions of several steps.

    The arrays are in sorted order. It goes through the tree of prefixes from the leaves up, so that a
    conversation's last turns have become one user by the time its first is met.
    """
    known = (np.frombuffer(prompts.flags, np.uint8)[order] & _ONE_OF_SEVERAL).data
    tokens_a_byte = (np.asarray(prompts.tokens) / np.asarray(prompts.sizes).clip(1))[order].data
    # The open prefixes: each one's length, first place and users, or None if they cannot be one.
    stack: list[tuple[int, int, set[int] | None]] = [(0, 0, None)]
    after = np.append(common[1:], 0)
    for place, (owner, reach) in enumerate(zip(owners.data, after.data, strict=True)):
        first, users = place, None if known[place] else {owner}
        while stack[-1][0] > reach:
            length, first, others = stack.pop()
            users = _few(users, others)
            added = length - max(reach, stack[-1][0])
            is_long = added >= _OWN_BYTES and added * tokens_a_byte[place] >= _OWN_TOKENS
            if users and is_long and place - first + 1 <= _OWN_SHARE * len(order):
                yield from [users] if len(users) > 1 else ()
                users = {min(users)}
        if stack[-1][0] == reach:
            _, first, others = stack.pop()
            users = _few(users, others)
        stack.append((reach, first, users))


def _few(users: set[int] | None, others: set[int] | None) -> set[int] | None:
    both = users | others if users and others else None
    return both if both and len(both) <= _FEW_USERS else None


def _joined(roots: Ints, groups: Iterable[set[int]]) -> Ints:
    """Each row's first row of the same user, once the users in each group are one."""
    parents = np.arange(len(roots))

    def root(row: int) -> int:
        while (parent := int(parents[row])) != row:
            parents[row] = parents[parent]
            row = parent
        return row

    for group in groups:
        found = list(map(root, group))
        parents[found] = min(found)
    while (parents[parents] != parents).any():
        parents = parents[parents]
    return np.asarray(parents[roots])


def _shared_with_earlier(order: Ints, common: Ints, ranks: Ints) -> Ints:
    found = np.empty_like(order)
    found[order] = shared_with_earlier(common, ranks[order])
    return found
