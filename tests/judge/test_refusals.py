"""A refused key and rejected requests are told from load, and from stray failures."""

import random

import pytest

from tests.support.agreement import check_agreement
from tests.support.folders import codes, judged, record
from tests.support.virtual_server import Scripted, error
from workers.model.refusals import refuses_key

LOAD, SLO = "load={rate: 10, duration: 20, arrivals: constant}", "slo.ttft_ms=5000"


def failing(when, status=401, message="token expired", **stream):
    """`when` is given the seconds since the first request."""

    def script(request):
        since_s = (request.arrived_ns - server.seen[0].arrived_ns) / 1e9
        return error(status, message) if when(since_s) else request.stream(**stream)

    return (server := Scripted(script))


def with_failures(fails, count=200, status=401, message="no", **fields):
    failure = {"end_ms": 1, "status": "http_error", "http_status": status, "error": message}
    return [
        record([], 100 * n, **failure | fields) if fails(n) else record([50], 100 * n)
        for n in range(count)
    ]


@pytest.mark.parametrize(
    ("status", "message", "refused"),
    [
        (401, None, True),
        (403, "Forbidden", True),
        (403, "The security token included in the request is expired", True),
        (403, "Invalid API key: request blocked", True),
        (400, "API key expired. Please renew the API key.", True),
        (403, "You exceeded your current quota", False),
        (403, "Key limit exceeded", False),
        (403, "Your input was flagged by moderation", False),
        (403, "Blocked by content policy", False),
        (400, "invalid token id", False),
        (429, "invalid api key", False),
    ],
)
def test_which_answers_refuse_the_key(status, message, refused):
    assert refuses_key(status, message) == refused


@pytest.mark.parametrize(
    ("keys", "stream"),
    [
        ([LOAD], {}),
        ([LOAD, SLO], {"first_ms": 2000, "gap_ms": 4000}),  # streams outlive the key
        ([LOAD, "load.warmup=15"], {}),
        (["load={concurrency: 1, duration: 60}"], {"first_ms": 85}),
    ],
)
def test_a_run_stops_when_its_key_does(keys, stream, run_virtual):
    server = failing(lambda since_s: since_s > 4.99, **stream)
    result = run_virtual(server, *keys, "target.check=false")
    verdict = check_agreement(result.dir)
    assert (verdict.exit_code, verdict.load, verdict.limited_by) == (5, "unknown", "key_refused")
    assert "The key stopped working 5.0 s into the run" in result.text
    assert "SLO MISSED" not in result.text
    assert server.arrivals_ms()[-1] < 11_000


def test_a_run_goes_on_past_stray_refusals_and_a_brief_outage(run_virtual):
    rng = random.Random(0)
    for server in (
        failing(lambda _: rng.random() < 0.3, first_ms=6000),
        failing(lambda since_s: 5 < since_s < 7),
        failing(lambda since_s: since_s > 5, 403, "quota exceeded"),
    ):
        verdict = run_virtual(server, LOAD).summary["verdict"]
        assert (verdict["ending"], verdict["limited_by"]) == ("complete", "errors")


@pytest.mark.parametrize(
    ("records", "told"),
    [
        (with_failures(lambda _: True, 1), "from the first request on"),
        (with_failures(lambda n: n >= 195), "stopped working 19.5 s into"),
        (with_failures(lambda n: n >= 100 and n % 2, url="second"), "refused our key"),
    ],
)
def test_a_key_that_was_refused_to_the_end_is_no_evidence(records, told):
    summary = judged(records, SLO)
    assert (summary.verdict.load, summary.verdict.limited_by) == ("unknown", "key_refused")
    assert (summary.exit_code, summary.slo.result) == (5, "inconclusive")
    assert told in summary.found("key_refused")[0].message


def test_stray_refusals_are_not_a_refused_key_even_at_the_end():
    runs = [with_failures(lambda n: n == 199)]
    for seed in range(30):
        rng = random.Random(seed)
        runs.append(with_failures(lambda _, rng=rng, seed=seed: rng.random() < seed / 40, 100))
    assert not any("key_refused" in codes(judged(records)) for records in runs)


@pytest.mark.parametrize(
    ("status", "message", "limited_by"),
    [
        *((status, "prompt too long", "rejected_requests") for status in (400, 404, 413, 422)),
        (400, "the model is overloaded", "errors"),
        (500, "prompt too long", "errors"),
    ],
)
@pytest.mark.parametrize("every", [1, 5])
def test_rejected_requests_are_no_matter_of_load(status, message, limited_by, every):
    summary = judged(with_failures(lambda n: n % every == 0, 50, status, message), SLO)
    assert (summary.verdict.load, summary.verdict.limited_by) == ("missed", limited_by)
    assert ("rejected_requests" in codes(summary)) == (limited_by != "errors")
