"""What stands behind a URL: the wording of answers, and the parts around the engines."""

import json
import re
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from random import Random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from orchestrator.deployment.metrics import read_metrics
from tests.support.programs import ENV, FIXTURES, ROOT
from workers.dialects import DIALECTS
from workers.dialects.decoder import Decoder
from workers.engine.service import Service
from workers.engine.settings import Settings, settings_from
from workers.model import canary
from workers.transport import repeats
from workers.transport.connection import Reads

MS, S = 10**6, 10**9
CHAT = "/v1/chat/completions"


def service_of(flags=""):
    """Every step takes 10 ms."""
    return Service(settings_from(f"--decode-ms 0 --prefill-ms 0 --late-steps 0 {flags}".split()))


def send(service, at_ns, prompt="a b c", tokens=3, headers=None, on_news=lambda _: None, **fields):
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "stream": True}
    return service.submit(CHAT, headers or {}, json.dumps(body | fields).encode(), at_ns, on_news)


def finish(service):
    while (at_ns := service.next_news_ns) is not None:
        service.advance(at_ns)


def token_ms(response):
    events, times_ns, *_ = response.take()
    return [at / MS for event, at in zip(events, times_ns, strict=True) if b'"delta"' in event]


def whole(service, response):
    finish(service)
    (body,) = response.take().events
    return json.loads(body)


def words(count, family="w"):
    return " ".join(f"{family}{place}" for place in range(count))


def loads(service):
    return [replica.load for replica in service.replicas]


def decoded(response, api="chat", choices=1):
    """By the real client, with an event in each read; and how many took its fast path."""
    events, times_ns, *_ = response.take()
    reads, skimmed = [b"%x\r\n%b\r\n" % (len(event), event) for event in events], []

    def skim(*arguments):
        run = repeats.skim(*arguments)
        skimmed.extend(run.times_ns if run else ())
        return run

    reads[0] = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + reads[0]
    reads[-1] += b"0\r\n\r\n"
    decoder = Decoder(DIALECTS[api], 1 << 27, choices, skim)
    decoder.feed(Reads.of(reads, times_ns, times_ns))
    assert decoder.outcome == ("ok", None)
    return decoder.reply, len(skimmed)


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_the_client_reads_a_stream_on_its_fast_path(api):
    service = service_of()
    body = {"prompt": "a b c", "messages": [{"content": "a"}, {"content": [{"text": "b c"}]}]}
    body |= {"max_tokens": 100, "stream": True, "stream_options": {"include_usage": True}}
    path = CHAT if api == "chat" else "/v1/completions?x=1"
    response = service.submit(path, {}, json.dumps(body).encode(), 0, lambda _: None)
    finish(service)
    reply, skimmed = decoded(response, api)
    assert list(reply.chunk_ns) == [10 * MS * n for n in range(1, 101)]
    assert (reply.input_tokens, reply.output_tokens()[0], skimmed >= 97) == (3, 100, True)


def test_a_stream_is_the_same_however_it_is_taken_and_says_what_a_whole_answer_does():
    service = service_of()
    often, once, unstreamed = (send(service, 0, tokens=20, stream=n < 2) for n in range(3))
    pieces = []
    for at_ms in range(0, 300, 17):
        service.advance(at_ms * MS)
        pieces += (taken := often.take()).events
        assert taken.ended == (at_ms >= 200)
    assert pieces == once.take().events
    assert pieces.pop() == b"data: [DONE]\n\n"
    text = "".join(json.loads(piece[6:])["choices"][0]["delta"]["content"] for piece in pieces)
    assert whole(service, unstreamed)["choices"][0]["message"]["content"] == text


def test_news_is_the_first_token_and_the_end_and_no_more():
    service, news, at_ns = service_of(), [], 0
    for name, stream in (("stream", True), ("whole", False)):
        send(service, 0, tokens=9, stream=stream, on_news=lambda _, n=name: news.append((n, at_ns)))
    while (at_ns := service.next_news_ns) is not None:
        service.advance(at_ns)
    assert news == [("stream", 10 * MS), ("stream", 90 * MS), ("whole", 100 * MS)]


def test_each_choice_is_a_sequence_of_the_batch():
    service = service_of("--max-batch 2")
    response = send(service, 0, tokens=2, n=3, stream_options={"include_usage": True})
    finish(service)
    reply, _ = decoded(response, choices=3)
    times = sorted(zip(reply.chunk_choice, (at // MS for at in reply.chunk_ns), strict=True))
    assert times == [(0, 10), (0, 20), (1, 20), (1, 30), (2, 30), (2, 40)]
    assert (list(reply.chunk_ns), reply.output_tokens()[0]) == (sorted(reply.chunk_ns), 6)


def test_the_next_turn_of_a_chat_finds_the_answer_cached_unless_salted_or_reset():
    service = service_of()
    answer = whole(service, send(service, 0, words(20), 30, stream=False))["choices"][0]["message"]
    messages = [{"content": words(20)}, answer, {"content": "and then?"}]

    def cached(at_s, **fields):
        response = send(service, at_s * S, messages=messages, stream=False, **fields)
        assert not service.reset_cache()
        return whole(service, response)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert (cached(1), cached(2, cache_salt="x"), service.reset_cache()) == (48, 0, True)
    assert cached(3) == 0


def test_a_prompt_is_handed_from_one_server_to_the_next():
    first, second = service_of("--prefill-ms 1"), service_of("--prefill-ms 1")
    asked = {"do_remote_decode": True}
    answer = whole(first, send(first, 0, words(50), 1, stream=False, kv_transfer_params=asked))
    response = send(second, 0, words(50), 1, kv_transfer_params=answer["kv_transfer_params"])
    finish(second)
    assert token_ms(response) == [11]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b"not json", "not a request"),
        (b'{"messages": [{"content": "\xff"}]}', "not a request"),
        (b"[]", "not a request"),
        (b'{"prompt": "x"}', "no messages"),
        (b'{"messages": [{}], "max_tokens": -1}', "max_tokens"),
        (b'{"messages": [{"content": "a b c"}], "max_tokens": 62}', "context length is 64 tokens"),
    ],
)
def test_a_bad_request_gets_a_400_at_once(body, said):
    news = []
    response = service_of("--kv-tokens 70").submit(CHAT, {}, body, 5, news.append)
    (text,), times_ns, ended, _ = response.take()
    assert (response.status, list(times_ns), ended, news) == (400, [5], True, [response])
    assert said in json.loads(text)["error"]["message"]


def test_a_full_queue_sheds_and_an_abort_makes_room():
    service = service_of("--max-batch 1 --max-queue 2")
    responses = [send(service, 0) for _ in range(4)]
    assert [response.status for response in responses] == [200, 200, 200, 503]
    service.abort(responses[1], 1)
    last = send(service, 2)
    finish(service)
    assert (token_ms(responses[1]), token_ms(last)) == ([], [70, 80, 90])


def test_a_quota_lets_its_burst_through_and_then_its_rate():
    service = service_of("--quota-requests 2 --quota-burst-s 5")
    first = [send(service, 0) for _ in range(11)]
    assert [response.status for response in first] == [200] * 10 + [429]
    assert [r.headers["x-ratelimit-remaining-requests"] for r in first[::5]] == ["9", "4", "0"]
    later = [send(service, n * 100 * MS).status for n in range(1, 101)]
    assert later == [429, 429, 429, 429, 200] * 20


def test_retry_after_is_when_a_quota_of_tokens_has_enough():
    service = service_of("--quota-tokens 10 --quota-burst-s 10")
    assert send(service, 0, tokens=147).status == 200  # more than the bucket holds
    assert send(service, 0, tokens=17).headers["Retry-After"] == "7"
    assert [send(service, at_ns, tokens=17).status for at_ns in (7 * S - 1, 7 * S)] == [429, 200]


@pytest.mark.parametrize(("routing", "after"), [("round_robin", [3, 1]), ("least_busy", [2, 2])])
def test_routing_by_turn_or_by_load(routing, after):
    service = service_of(f"--replicas 2 --routing {routing}")
    for tokens in (100, 1, 100):
        send(service, 0, tokens=tokens)
    send(service, 50 * MS)
    send(service, 50 * MS)
    assert loads(service) == after


def test_sessions_are_spread_evenly_and_only_a_dead_replicas_sessions_move():
    service = service_of("--replicas 3 --routing session")

    def homes():
        for session in range(600):
            before = loads(service)
            send(service, 0, headers={"x-session-id": str(session)})
            yield [now - then for now, then in zip(loads(service), before, strict=True)].index(1)

    first = list(homes())
    assert (list(homes()), min(Counter(first).values()) > 160) == (first, True)
    service.kill(0, 1)
    assert {was for was, now in zip(first, homes(), strict=True) if was != now} == {1}


def test_routing_by_prefix_follows_the_cache_until_a_replica_is_far_busier():
    service, seen = service_of("--replicas 2 --routing prefix"), []
    for place, family in enumerate("abbba" + "a" * 45):
        send(service, place * 20 * MS, words(40, family), 1000)
        seen.append(loads(service))
    assert (seen[4], seen[14], seen[-1]) == ([2, 3], [12, 3], [25, 25])


def test_a_pause_holds_streams_and_new_requests_of_that_replica_alone():
    service = service_of("--replicas 2")
    held, other = send(service, 0), send(service, 0)
    service.pause(15 * MS, 0)
    new = send(service, 20 * MS, tokens=1)
    finish(service)
    assert (token_ms(held), token_ms(other), token_ms(new)) == ([10], [10, 20, 30], [])
    service.resume(115 * MS, 0)
    finish(service)
    assert (token_ms(held), token_ms(new)) == ([120, 130], [130])


def test_a_kill_drops_streams_and_a_start_begins_afresh():
    service, news = service_of(), []
    response = send(service, 0, words(40), 9, on_news=news.append)
    service.kill(25 * MS)
    taken = response.take()
    assert (len(taken.events), taken.ended, taken.dropped, len(news)) == (2, False, True, 2)
    assert (service.alive, send(service, 30 * MS).take().dropped) == (False, True)
    service.start(40 * MS)
    usage = whole(service, send(service, 40 * MS, words(40), stream=False))["usage"]
    assert (usage["prompt_tokens_details"]["cached_tokens"], response.take().events) == (0, [])


def test_an_added_replica_gets_its_share():
    service = service_of()
    assert service.add_replica() == 1
    for _ in range(4):
        send(service, 0)
    assert loads(service) == [2, 2]


def test_a_death_and_a_cold_start_count_from_the_first_request():
    service = service_of("--cold-s 0.05 --cold-factor 3 --die-after-s 0.095 --restart-after-s 1")
    first = send(service, 1000 * MS, tokens=50)
    finish(service)
    assert (token_ms(first), first.end_ns) == ([1030, 1060, 1070, 1080, 1090], 1095 * MS)
    assert send(service, 2094 * MS).dropped
    second = send(service, 3000 * MS, tokens=50)
    finish(service)
    assert (token_ms(second)[:3], second.dropped) == ([3030, 3060, 3070], False)


def stalled_gaps(seed):
    service = service_of(f"--stall-ms 500 --stall-every-s 1 --seed {seed}")
    response = send(service, 0, tokens=40_000)
    finish(service)
    times = [0, *token_ms(response)]
    return [round(after - before) for before, after in pairwise(times)]


def test_stalls_come_at_their_rate_and_follow_the_seed():
    gaps = stalled_gaps(1)
    assert {gap % 500 for gap in gaps} == {10}
    assert sum(gap // 500 for gap in gaps) == pytest.approx(400, abs=60)  # three deviations
    assert gaps == stalled_gaps(1) != stalled_gaps(2)


@pytest.mark.parametrize(
    ("flags", "verdicts"),
    [
        ("", ["right", "right", "right"]),
        ("--corrupt 1", ["right", "wrong", "wrong"]),
        ("--swap 1", ["right", "crossed", "crossed"]),
    ],
)
def test_canaries_go_wrong_only_beside_other_requests(flags, verdicts):
    service, codes = service_of(flags), [canary.code_of("run", n) for n in range(3)]
    asked = [canary.asking_for(code, [{"role": "user", "content": "hello"}]) for code in codes]
    responses = [send(service, 0, messages=messages, stream=False) for messages in asked]
    answers = [whole(service, each)["choices"][0]["message"]["content"] for each in responses]
    assert [canary.judge("run", *pair) for pair in zip(codes, answers, strict=True)] == verdicts


def test_metrics_have_vllms_names_and_add_up_over_replicas():
    service = service_of("--replicas 2 --max-batch 1 --kv-tokens 160")
    for at_ms in (0, 0, 100, 100, 100):
        send(service, at_ms * MS, words(40), 4)
    service.advance(115 * MS)
    assert {name: value for _, name, value in read_metrics(service.metrics())} == {
        "running": 2,
        "waiting": 1,
        "kv_cache_use": 0.3,
        "prompt_tokens": 160,
        "output_tokens": 10,
        "cache_query_tokens": 160,
        "cache_hit_tokens": 64,
        "preemptions": 0,
    }
    real = (FIXTURES / "captures/vllm-metrics.http").read_text()
    families = text_string_to_metric_families(service.metrics(0))
    ours = {sample.name: sample.value for family in families for sample in family.samples}
    assert [name for name in ours if f"\n{name}{{" not in real] == []
    assert ours["vllm:time_to_first_token_seconds_sum"] == 0.01


def troubled_run(looks_every_ns=None):
    """Every response of a service with all its parts in use."""
    flags = "--replicas 3 --routing prefix --kv-tokens 320 --context-ns 33.3 --quota-requests 90 "
    flags += "--stall-ms 40 --stall-every-s 0.3 --cold-s 0.2 --die-after-s 1 --restart-after-s 0.5"
    service, random, responses = service_of(f"{flags} --corrupt 0.2"), Random(0), []
    for at_ns in range(0, 2 * S, 10 * MS):
        for look_ns in range(at_ns - 10 * MS, at_ns, looks_every_ns or S)[1:]:
            service.advance(look_ns)
        prompt = words(random.randint(1, 90), random.choice("abcde"))
        responses.append(send(service, at_ns, prompt, random.randint(1, 40)))
    finish(service)
    return [(response.status, response.take()) for response in responses], service.metrics()


def test_results_do_not_depend_on_how_often_the_service_is_advanced():
    assert troubled_run() == troubled_run(MS)


def test_block_names_are_the_same_in_every_process():
    script = "from workers.engine.kv_cache import *; print(block_hashes(list('abcdef'), 2))"
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=ENV | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert (first, len(set(json.loads(first)))) == (second, 3)


def test_the_manual_has_every_flag_with_its_default():
    rows = re.findall(r"^\| `(--.*?)` \| (.*?) \|", (ROOT / "docs/simulator.md").read_text(), re.M)
    assert len(dict(rows)) == Settings.__struct_fields__.index("bends")  # the rest are a twin's
    written = settings_from([f"{flag}={default.replace(',', '')}" for flag, default in rows])
    assert written == settings_from([]) == Settings()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--max-batch 0", "--max-batch: must be from 1 to"),
        ("--step-ms nan", "--step-ms: must be from 0 to"),
        ("--corrupt 2", "--corrupt: must be from 0 to 1"),
        ("--routing best", "least_busy"),
        ("--kv-tokens 8", "--kv-tokens must hold two blocks"),
        ("--restart-after-s 1", "needs --die-after-s"),
        ("--fast", "unrecognized arguments: --fast"),
    ],
)
def test_a_bad_flag_is_named(flags, said):
    with pytest.raises(ValueError, match=said):
        settings_from(flags.split())
