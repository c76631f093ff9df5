"""The fast path, in both implementations, against a decoder that reads every event whole."""

import json
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import DONE, event, token, usage
from tests.support.transports import need_compiled
from tests.workers.test_decoder import CAPTURES, CASES, HEAD, body_of, chunked, cut, meaning
from workers.dialects import DIALECTS
from workers.dialects.decoder import Decoder
from workers.transport import compiled, repeats
from workers.transport.connection import Reads

END = b"0\r\n\r\n"


@cache
def skimmers():
    need_compiled()
    return repeats.skim, compiled.Skimmer()


def decoded(reads, skim, api="chat", at_once=1000):
    """All that a record is made of, and how many events were skimmed."""
    skimmed = []

    def counting(*arguments):
        run = skim(*arguments)
        skimmed.extend(run.times_ns if run else ())
        return run

    decoder, times = Decoder(DIALECTS[api], 1 << 27, skim=counting), range(len(reads))
    for at in range(0, len(reads), at_once):
        part = slice(at, at + at_once)
        decoder.feed(Reads.of(reads[part], times[part], times[part]))
    decoder.close(clean=True)
    reply = decoder.reply
    chunks = reply.chunk_ns, reply.chunk_tokens, reply.empty, decoder.overtaken
    counts = reply.cached_tokens, reply.reasoning_tokens, reply.first_answer_ns, reply.now_ns
    return (meaning(decoder), chunks, counts, decoder.reusable), len(skimmed)


def agree(reads, api="chat", at_once=1000):
    whole, _ = decoded(reads, lambda *_: None, api)
    python, native = (decoded(reads, skim, api, at_once) for skim in skimmers())
    assert python == native
    assert python[0] == whole
    return python[1]


def framed(*events):
    return chunked(*events, head=b"", end=b"")


def by_chunk(response):
    return [part for part in re.split(rb"(?<=\n\r\n)", response) if part]


RESPONSES = {path.stem: path.read_bytes() for path in CAPTURES}
RESPONSES |= {case["name"]: chunked(*re.split(rb"(?<=\n\n)", body_of(case))) for case in CASES}


@pytest.mark.parametrize("name", RESPONSES)
def test_every_stream_cut_and_joined_at_every_byte(name):
    reads = by_chunk(RESPONSES[name])
    reads[5:-4] = []  # more of the same
    for at, read in enumerate(reads):
        for place in range(1, min(len(read), 300)) if at in (2, 3) else (len(read) // 2,):
            agree([*reads[:at], read[:place], read[place:], *reads[at + 1 :]])
        agree([*reads[:at], b"".join(reads[at : at + 2]), *reads[at + 2 :]])


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields}]}


def counted(text, tokens, more=0):
    told = {"prompt_tokens": 7, "completion_tokens": tokens, "total_tokens": 7 + tokens + more}
    return event(delta(content=text) | {"usage": told})


def named(kind, **fields):
    return f"event: {kind}\n" + event({"type": kind, **fields})


SHAPES = {
    "plain": ("chat", lambda text, n: token(text)),
    "CR LF": ("chat", lambda text, n: token(text).replace("\n", "\r\n")),
    "running usage": ("chat", lambda text, n: counted(text, 3 * n + 1)),
    "tool call": (
        "chat",
        lambda text, n: event(delta(tool_calls=[{"function": {"arguments": text}}])),
    ),
    "reasoning twice": (
        "chat",
        lambda text, n: event(delta(reasoning=text, reasoning_content=text)),
    ),
    "unescaped": (
        "chat",
        lambda text, n: f"data: {json.dumps(delta(content=text), ensure_ascii=False)}\n\n",
    ),
    "padded": (
        "chat",
        lambda text, n: event(delta(content=text) | {"created": n, "obfuscation": "x" * (n % 3)}),
    ),
    "completions": ("completions", lambda text, n: event({"choices": [{"text": text}]})),
    "anthropic": ("messages", lambda text, n: named("content_block_delta", delta={"text": text})),
    "its tools": (
        "messages",
        lambda text, n: named("content_block_delta", delta={"partial_json": text}),
    ),
    "responses": (
        "responses",
        lambda text, n: named("response.output_text.delta", delta=text, sequence_number=n),
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_event_takes_the_fast_path(shape):
    api, make = SHAPES[shape]
    texts = [" a", '"q"', "\\", "é\n", "😀"] * 8
    assert agree([HEAD, *(framed(make(text, n)) for n, text in enumerate(texts))], api) >= 38


@pytest.mark.parametrize(
    "name", ["vllm-chat-stream", "vllm-chat-stream-continuous-usage", "llamacpp-chat-stream"]
)
def test_so_do_real_servers_events(name):
    reads = by_chunk(RESPONSES[name])
    assert agree(reads) >= len(reads) - 8 > 0


ODD = [
    token(""),
    token(None),
    token("d", index=1),
    token("e", "stop"),
    usage(1, 2),
    DONE,
    ": ping\n\n",
]
ODD += [token("h")[:30], token("i")[30:], token("j").replace(" ", "\r", 1), event({"error": "no"})]
ODD += [
    event(delta(content="k", reasoning="hm")),
    event(delta(reasoning="k", reasoning_content="l")),
]
ODD += [
    counted("m", 1),
    counted("n", 500, more=9),
    counted("o", 2**31),
    token("\ud83d"),
    token("\ude00"),
]
ODD += [
    event({"choices": [{"text": "p", "token_ids": [1]}]}),
    counted("r", 700).replace("700", "0700"),
]
ODD += [token("s").replace('"s"', '"\\x"'), token("t").encode().replace(b'"t"', b'"\xff"')]


@settings(max_examples=600)
@given(
    st.sampled_from(list(SHAPES)),
    st.lists(
        st.text(max_size=3) | st.just(" word") | st.sampled_from(ODD).map(lambda odd: [odd]),
        max_size=20,
    ),
    st.lists(st.integers(0, 20), max_size=4),
    st.lists(st.integers(0, 20), max_size=4),
    st.lists(st.integers(0, 10**4), max_size=2),
    st.integers(1, 9),
)
def test_odd_events_among_the_repeats(shape, script, one_chunk, one_read, cuts, at_once):
    api, make = SHAPES[shape]
    events = [
        make(each, n) if isinstance(each, str) else each[0]
        for n, each in enumerate(["a", "b", *script])
    ]
    events = [each.encode() if isinstance(each, str) else each for each in events]
    for at in one_chunk:
        events[at : at + 2] = [b"".join(events[at : at + 2])]
    reads = [HEAD, *map(framed, events), END]
    for at in one_read:
        reads[at : at + 2] = [b"".join(reads[at : at + 2])]
    for place in cuts:
        at = place % len(reads)
        reads[at : at + 1] = cut(reads[at], [place]) or [b""]
    agree(list(filter(None, reads)), api, at_once)


@settings(max_examples=600)
@given(
    st.sampled_from(list(SHAPES)),
    st.integers(0, 400),
    st.binary(max_size=2),
    st.integers(0, 2),
    st.booleans(),
)
def test_any_damage_to_a_repeat(shape, place, new, gone, framing_too):
    api, make = SHAPES[shape]
    events = [make(" word", n).encode() for n in range(6)]
    hurt = framed(events[4]) if framing_too else events[4]
    place %= len(hurt)
    hurt = hurt[:place] + new + hurt[place + gone :]
    agree(
        [
            HEAD,
            *map(framed, events[:4]),
            hurt if framing_too else framed(hurt),
            framed(events[5]),
            END,
        ],
        api,
    )


def test_a_run_longer_than_the_compiled_skimmers_room():
    reads = [
        HEAD,
        *[framed(token("x" * 900))] * 300,
        framed(token("y" * 70_000)),
        framed(DONE),
        END,
    ]
    assert decoded(reads, skimmers()[1])[0] == decoded(reads, lambda *_: None)[0]
