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
from workers.dialects.decoder import Decoder
from workers.transport.connection import Reads
from workers.transport.http import Response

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
            decoder.feed(Reads.of([data], [position], [0]))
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
    decoder.feed(Reads.of([chunked(token("a", "stop"), ending)], [0], [0]))
    assert decoder.outcome[0] == status


@pytest.mark.parametrize(
    ("script", "tokens", "dropped"),
    [
        ("_________.__________._________.xxxx", 4, [0, 1, 2]),
        ("_________.__________._________.xxxx", 5, [0, 1, 2]),  # an unseen end-of-text token
        (".________________.________________xx", 9, [0, 1]),  # several tokens a chunk
        (".________________.________________xxx", None, [0, 1]),
        ("xx.x.xxxxx.x", 9, [2, 4, 10]),  # signs of life between tokens
        ("...xx", 5, []),  # an emoji
        ("...xx", 6, []),
        ("...xx", None, []),
        (".___________________xxx", 4, []),
        ("......", 4, [0, 1]),
    ],
)
@pytest.mark.parametrize("at_once", [False, True])
def test_an_empty_chunk_is_a_token_only_where_there_is_room_for_it(
    script, tokens, dropped, at_once
):
    """Each character is 20 ms: a token, an empty chunk, or nothing."""
    sent = {20_000_000 * n: token({"x": "a", ".": ""}[c]) for n, c in enumerate(script) if c != "_"}
    sent[10**10] = FINISH + (usage(1, tokens) if tokens else "") + DONE
    reads, decoder = (
        [HEAD, *(chunked(each, head=b"", end=b"") for each in sent.values())],
        Decoder(DIALECTS["chat"], 1 << 20),
    )
    times = [0, *sent]
    for part in (
        [slice(0, 2), slice(2, -1), slice(-1, None)]
        if at_once
        else map(slice, range(len(reads)), range(1, 99))
    ):
        decoder.feed(Reads.of(reads[part], times[part], times[part]))
    assert decoder.reply.no_tokens() == dropped


def test_an_empty_chunk_that_running_usage_does_not_count_is_no_token():
    def counted(text, tokens):
        return event(
            {"choices": [{"delta": {"content": text}}], "usage": {"completion_tokens": tokens}}
        )

    reply = decode(chunked(counted("", 0), counted("", 1), counted("a", 3), FINISH, DONE)).reply
    assert (list(reply.chunk_tokens), len(reply.chunk_ns), reply.no_tokens()) == ([1, 2], 2, [])


@pytest.mark.parametrize(
    ("reason", "status"),
    [
        (reason, "stream_error")
        for reason in (
            "timeout",
            "insufficient_system_resource",
            "time_limit",
            "TIMEOUT",
            "canceled",
            "network_error",
        )
    ]
    + [(reason, "ok") for reason in ("eos_token", "token_limit", "content_filter", "tool_calls")]
    + [("not_finished", "truncated")],
)
def test_finish_reasons(reason, status):
    assert decode(chunked(token("a"), token("b", reason))).outcome[0] == status


PLAIN = {"prompt_tokens": 9, "completion_tokens": 5}
STOP = {"delta": {}, "finish_reason": "stop"}


@pytest.mark.parametrize(
    ("last", "counts"),
    [
        (
            {"usage": PLAIN | {"prompt_cache_hit_tokens": 4, "prompt_tokens_details": {}}},
            (9, 5, 4, None),
        ),
        ({"usage": PLAIN | {"cached_tokens": 4}}, (9, 5, 4, None)),
        ({"usage": PLAIN | {"num_cached_tokens": 4}}, (9, 5, 4, None)),
        ({"usage": PLAIN | {"cache_read_input_tokens": 4, "total_tokens": 18}}, (13, 5, 4, None)),
        ({"usage": PLAIN, "timings": {"cache_n": 4}}, (9, 5, 4, None)),
        (
            {"usage": PLAIN | {"reasoning_tokens": 2, "completion_tokens_details": {}}},
            (9, 5, None, 2),
        ),
        ({"usage": PLAIN | {"reasoning_tokens": 2, "total_tokens": 14}}, (9, 5, None, 2)),
        ({"usage": PLAIN | {"reasoning_tokens": 2, "total_tokens": 16}}, (9, 7, None, 2)),
        ({"usage": PLAIN | {"total_tokens": 44}}, (9, 35, None, 30)),
        ({"usage": {"input_tokens": 9, "output_tokens": 5}}, (9, 5, None, None)),
        ({"x_groq": {"usage": PLAIN}}, (9, 5, None, None)),
        ({"choices": [STOP | {"usage": PLAIN}]}, (9, 5, None, None)),
    ],
)
def test_each_servers_spelling_of_usage(last, counts):
    reply = decode(chunked(token("a"), event({"choices": [STOP]} | last), DONE)).reply
    assert (
        reply.input_tokens,
        reply.output_tokens()[0],
        reply.cached_tokens,
        reply.reasoning_tokens,
    ) == counts


def test_anthropics_thinking_tokens():
    told = {"output_tokens": 9, "output_tokens_details": {"thinking_tokens": 7}}
    last = event({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": told})
    assert decode(chunked(last), api="messages").reply.reasoning_tokens == 7


@pytest.mark.parametrize(
    "kind",
    [
        "custom_tool_call_input",
        "mcp_call_arguments",
        "code_interpreter_call_code",
        "shell_call_command",
    ],
)
def test_every_kind_of_tool_call_is_output(kind):
    reply = decode(
        chunked(event({"type": f"response.{kind}.delta", "delta": "ls"})), api="responses"
    ).reply
    assert (len(reply.chunk_ns), reply.first_answer_ns, reply.choices[0].other) == (1, 0, b"ls")


def test_the_limit_is_on_what_is_held_and_not_on_what_is_repeated():
    def so_far(tokens):
        meta = {"completion_tokens": tokens, "finish_reason": "length" if tokens == 600 else None}
        return chunked(event({"text": " tea" * tokens, "meta_info": meta}), head=b"", end=b"")

    reads = [HEAD, *map(so_far, range(1, 601)), b"0\r\n\r\n"]
    assert sum(map(len, reads)) > 10 * 65536
    assert decode(*reads, api="sglang", limit=65536).outcome == ("ok", None)
    endless = [chunked(token("tea " * 99), head=b"", end=b"")] * 600
    assert decode(HEAD, *endless, limit=65536).outcome[0] == "stream_error"


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from([b"0\r\n", b"\r\n0\r\n\r\n", b"0", b"\r\n", b"id: 1"]), max_size=5),
    st.integers(0, 100),
)
def test_only_the_last_chunk_is_taken_for_the_end_of_a_body(pieces, place):
    body = chunked(*pieces, head=b"")
    for seen in (0, place % len(body)):
        for until in range(seen + 1, len(body) + 1):
            response = Response()
            response.feed(chunked("first", end=b"") + body[:seen])
            if seen == 0:
                assert response.ends_with(body[:until]) == (until == len(body))
            else:
                assert until == len(body) or not response.ends_with(body[seen:until])
