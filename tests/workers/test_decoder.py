import gzip
import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.programs import FIXTURES
from tests.support.server import DONE, event, token, usage
from workers.dialects import DIALECTS
from workers.wire.decoder import Decoder

CASES = json.loads((FIXTURES / "stream_cases.json").read_text("utf-8"))
CAPTURES = sorted(path for path in (FIXTURES / "captures").iterdir() if "metrics" not in path.name)
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
FINISH = token(None, "stop")


def chunked(*bodies, head=HEAD, end=b"0\r\n\r\n"):
    bodies = [body.encode() if isinstance(body, str) else body for body in bodies]
    return head + b"".join(b"%x\r\n%b\r\n" % (len(body), body) for body in bodies if body) + end


def decode(*reads, api="chat", clean=True, limit=1 << 27):
    decoder = Decoder(DIALECTS[api], limit)
    for position, data in enumerate(reads):
        if decoder.outcome is None:
            decoder.feed([data], [position])
    decoder.close(clean=clean)
    return decoder


def meaning(decoder):
    reply = decoder.reply
    texts = {
        index: (bytes(c.answer), bytes(c.other), c.finish_reason)
        for index, c in reply.choices.items()
    }
    return (
        decoder.outcome,
        texts,
        list(reply.chunk_choice),
        reply.output_tokens(),
        reply.input_tokens,
    )


def text(decoder):
    return decoder.reply.choices[0].answer.decode()


def body_of(case):
    return b"".join(write[1].encode()[slice(*write[2:] or [None])] for write in case["writes"])


def cut(data, places):
    bounds = [0, *sorted(place % (len(data) + 1) for place in places), len(data)]
    return [data[a:b] for a, b in pairwise(bounds) if a < b]


places = st.lists(st.integers(0, 10**6), max_size=40)


@settings(max_examples=400)
@given(st.sampled_from(CASES), places, places)
def test_a_scripted_stream_means_the_same_however_it_is_cut(case, chunk_cuts, read_cuts):
    head = HEAD.replace(b"200", b"%d" % case.get("http_status", 200))
    end = b"" if case.get("end") else b"0\r\n\r\n"
    whole = decode(chunked(body_of(case), head=head, end=end))
    reads = cut(chunked(*cut(body_of(case), chunk_cuts), head=head, end=end), read_cuts)
    assert whole.outcome[0] == case["expect"]["status"]
    assert meaning(decode(*reads)) == meaning(whole)


@settings(max_examples=300)
@given(st.sampled_from(CAPTURES), places)
def test_a_recorded_response_means_the_same_however_it_is_cut(path, cuts):
    data = path.read_bytes()
    assert meaning(decode(*cut(data, cuts))) == meaning(decode(data))


token_events = st.sampled_from(
    [token("a"), token(" b\n"), token(""), event({"choices": [{"text": "c"}]})] * 6
    + [event({"choices": [{"delta": {name: "hm"}}]}) for name in ("reasoning", "reasoning_content")]
    * 3
    + [token(None), token("d", index=1), token("e", "stop"), usage(1, 2), DONE, ": ping\n\n"]
    + [token("f") + token("g"), token("h")[:30], token("i")[30:], token("j").replace(" ", "\r", 1)]
    + [event({"choices": [{"delta": {"content": "k", "reasoning": "hm"}}]}), event({"error": "no"})]
)


@settings(max_examples=1000)
@given(
    st.lists(st.tuples(token_events, st.integers(1, 4)), max_size=8),
    st.integers(2, 6),
    st.booleans(),
    st.lists(st.integers(2, 12), max_size=3),
)
def test_reads_decoded_in_batches_mean_the_same_as_one_by_one(runs, size, ended, merged):
    events = [token("first"), *(each for each, times in runs for _ in range(times))]
    reads = [HEAD, *(chunked(each, head=b"", end=b"") for each in events), *[b"0\r\n\r\n"] * ended]
    for at in merged:
        if at < len(reads):
            reads[at : at + 2] = [b"".join(reads[at : at + 2])]
    batched = Decoder(DIALECTS["chat"], 1 << 20)
    for at in range(0, len(reads), size):
        batched.feed(reads[at : at + size], list(range(len(reads)))[at : at + size])
    batched.close(clean=True)
    single = decode(*reads)
    assert meaning(batched) == meaning(single)
    assert (batched.reply.chunk_ns, batched.overtaken) == (single.reply.chunk_ns, single.overtaken)
    assert batched.reply.first_answer_ns == single.reply.first_answer_ns


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    "choices",
                    "delta",
                    "content",
                    "index",
                    "usage",
                    "completion_tokens",
                    "finish_reason",
                    "error",
                    "type",
                    "text",
                    "token",
                    "meta_info",
                    "message",
                    "response",
                    "output_tokens",
                    "tool_calls",
                    "function",
                    "data",
                    "details",
                ]
            ),
            inner,
            max_size=4,
        )
    ),
)


@settings(max_examples=600)
@given(
    st.sampled_from(list(DIALECTS)),
    st.lists(
        st.binary(max_size=60) | json_values.map(lambda value: event(value).encode()), max_size=5
    ),
    st.sampled_from(["raw", "body", "json"]),
)
def test_arbitrary_bytes_never_raise(api, parts, framing):
    parts = [part.removeprefix(b"data: ") for part in parts] if framing == "json" else parts
    decoder = decode(*(parts if framing == "raw" else [chunked(*parts)]), api=api)
    assert decoder.outcome[0] in ("ok", "stream_error", "truncated", "http_error")
    decoder.reply.output_tokens()


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.stem)
def test_recorded_responses(path):
    data = path.read_bytes()
    decoder = decode(data)
    told = [int(count) for count in re.findall(rb'"completion_tokens": ?(\d+)', data)]
    if not data.startswith(b"HTTP/1.1 200"):
        assert decoder.outcome[0] == "http_error"
        assert not decoder.outcome[1].startswith("{")
    elif "kv-full" in path.name:
        assert decoder.outcome == ("stream_error", "Context size has been exceeded.")
    else:
        assert decoder.outcome == ("ok", None)
        expected = 8 if path.stem.startswith("llamacpp-n2") else told[-1] if told else None
        assert decoder.reply.output_tokens()[0] == expected


def test_choices_are_told_apart():
    llama, vllm = (
        decode((FIXTURES / f"captures/{name}-n2-stream.http").read_bytes()).reply
        for name in ("llamacpp", "vllm")
    )
    assert llama.output_tokens() == (8, [4, 4])
    assert list(llama.chunk_choice) == [1, 0, 1, 0, 1, 0, 1, 0]
    assert (llama.input_tokens, llama.cached_tokens) == (38, 37)
    assert vllm.output_tokens() == (8, None)
    assert vllm.choices[1].answer == b"The dragon, proud"


def test_unprintable_tokens_are_output_from_the_first():
    reply = decode((FIXTURES / "captures/vllm-emoji.http").read_bytes()).reply
    assert len(reply.chunk_ns) == 12  # the 13th shares its empty event with the finish reason


@pytest.mark.parametrize(
    "body",
    [
        (token("a") + token("b") + FINISH).replace("\n", "\r"),
        "\ufeff" + token("a") + token("b") + FINISH,
        "id: 1\nretry: 5\nevent: message\n" + token("a") + "data:\n\n" + token("b") + FINISH,
        token("a").replace('"delta"', '\ndata: "delta"') + token("b") + FINISH,
        token("a") + "event: ping\ndata: 2026-01-01 10:00\n\n" + token("b") + FINISH,
        token("a").replace('"index"', '"logprob": -Infinity, "index"') + token("b") + FINISH,
        token([{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}])
        + token("ab")
        + FINISH,
        token("a") + token("b") + DONE,
        token("ab") + FINISH + "data: [DONE]",
        token("ab") + FINISH + DONE + token("late"),
        "\n\n" + token("ab", "stop"),
    ],
)
def test_streams_that_are_whole(body):
    for reads in ([chunked(body)], [chunked(*(bytes([byte]) for byte in body.encode()))]):
        decoder = decode(*reads)
        assert (decoder.outcome, text(decoder)) == (("ok", None), "ab")


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (token("a") + "data: {not json\n\n" + FINISH + DONE, "stream_error", "not json"),
        (token("a") + "data: 7\n\n" + FINISH, "stream_error", "unreadable"),
        ('{"error": {"message": "quota"}}', "stream_error", "quota"),
        ('{"object": "error", "message": "old style"}', "stream_error", "old style"),
        ("<html>Sign in</html>", "stream_error", "Sign in"),
        ('error: {"code": 400, "message": "context full"}\n\n', "stream_error", "context full"),
        (token("a") + "event: error\ndata: gone\n\n", "stream_error", "gone"),
        (token("a") + FINISH + event({"error": "late"}), "stream_error", "late"),
        (token("a", "error") + DONE, "stream_error", "error"),
        (token("a", index=10**9), "stream_error", "out of range"),
        (DONE, "truncated", "no output"),
        (": ping\n\n", "truncated", "no output"),
        (token("a") + FINISH[:-20], "truncated", "before it had finished"),
        (token("a", "stop") + token("b", index=1) + DONE, "truncated", "before it had finished"),
    ],
)
def test_streams_that_are_not(body, status, message):
    outcome = decode(chunked(body)).outcome
    assert outcome[0] == status
    assert message in outcome[1]


def test_a_dropped_connection_is_fine_only_after_the_end_marker():
    assert decode(chunked(token("a", "stop"), end=b""), clean=False).outcome[0] == "truncated"
    assert decode(chunked(token("a", "stop") + DONE, end=b""), clean=False).outcome[0] == "ok"


def test_half_a_character_is_no_error():
    decoder = decode(
        chunked(token("\ud83d"), token("\ude00").encode().replace(b"\\ude00", b"\xff"), FINISH)
    )
    assert (decoder.outcome[0], len(decoder.reply.chunk_ns)) == ("ok", 2)


def test_every_framing_gives_the_same():
    body = (token("a") + token("b", "stop") + usage(5, 2) + DONE).encode()
    plain = b"HTTP/1.1 200 OK\r\n"
    framings = [
        plain + b"Content-Length: %d\r\n\r\n" % len(body) + body,
        plain + b"Connection: close\r\n\r\n" + body,
        b"HTTP/1.1 100 Continue\r\n\r\n" + chunked(body),
        chunked(
            gzip.compress(body), head=HEAD.replace(b"OK\r\n", b"OK\r\nContent-Encoding: gzip\r\n")
        ),
    ]
    assert [meaning(decode(data)) for data in framings] == [meaning(decode(chunked(body)))] * 4


def test_a_large_event_in_small_reads():
    data = chunked(token("x" * 8_000_000, "stop"))  # quadratic work would run into the test's limit
    decoder = decode(*(data[at : at + 100] for at in range(0, len(data), 100)))
    assert (decoder.outcome[0], len(text(decoder))) == ("ok", 8_000_000)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_response_past_the_limit_is_ended(zipped):
    body = token("x" * 3_000_000).encode()
    head = HEAD.replace(b"OK\r\n", b"OK\r\nContent-Encoding: gzip\r\n") if zipped else HEAD
    data = chunked(gzip.compress(body) if zipped else body, head=head)
    outcome = decode(
        *(data[at : at + 65536] for at in range(0, len(data), 65536)), limit=1 << 20
    ).outcome
    assert outcome == ("stream_error", "the response passed 1 MB; raise target.max_response_mb")


def test_reasoning_comes_before_the_first_answer_and_details_are_kept():
    details = {
        "prompt_tokens_details": {"cached_tokens": 3},
        "completion_tokens_details": {"reasoning_tokens": 1},
    }
    thought = event({"choices": [{"delta": {"reasoning_content": "hm"}}]})
    reply = decode(
        HEAD,
        chunked(thought, head=b"", end=b""),
        chunked(token("a", "stop"), usage(5, 2, **details), head=b""),
    ).reply
    assert (list(reply.chunk_ns), reply.first_answer_ns) == ([1, 2], 2)
    assert (reply.cached_tokens, reply.reasoning_tokens) == (3, 1)


def test_tokens_per_chunk_come_from_running_usage_or_token_ids():
    def running(content, total):
        return event(
            {"choices": [{"delta": {"content": content}}], "usage": {"completion_tokens": total}}
        )

    def with_ids(delta, ids):
        return event({"choices": [{"delta": delta, "token_ids": ids}]})

    assert list(decode(chunked(running("a", 1), running("b c", 3))).reply.chunk_tokens) == [1, 2]
    assert list(
        decode(chunked(with_ids({"content": "a b"}, [1, 2]), with_ids({}, [3]))).reply.chunk_tokens
    ) == [2, 1]


@pytest.mark.parametrize(
    ("ending", "status"), [("", "truncated"), (DONE, "ok"), (usage(1, 1), "ok")]
)
def test_a_choice_that_never_began(ending, status):
    decoder = Decoder(DIALECTS["chat"], 1 << 20, choices=2)
    decoder.feed([chunked(token("a", "stop"), ending)], [0])
    assert decoder.outcome[0] == status
