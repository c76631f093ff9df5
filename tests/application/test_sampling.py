"""Checks in their own process, when they cannot keep up, and when they crash."""

import json

import pytest

from tests.application.test_answers import findings, rows_in
from tests.support.server import DONE, token, usage

CHECKS = """
import os, time

def slow(row, answer):
    time.sleep(0.1)
    return answer == "yes"

def deadly(row, answer):
    return answer == "yes" or os._exit(1)
"""


async def echo(exchange):
    exchange.head()
    exchange.write(token(exchange.prompt.split()[-1], "stop") + usage(4, 1) + DONE)
    exchange.end()


@pytest.fixture
def checked_by(run, serve, tmp_path):
    (tmp_path / "mine.py").write_text(CHECKS)

    def checked_by(name, words, *keys):
        rows = rows_in(tmp_path / "rows.jsonl", [{"prompt": f"say {word}"} for word in words])
        keys = f"dataset.check={tmp_path}/mine.py:{name}", f"load.requests={len(words)}", *keys
        return run(serve(echo), rows, "dataset.shuffle=false", "tokenizer.mode=none", *keys)

    return checked_by


@pytest.mark.slow
def test_a_sample_covers_the_whole_run_and_the_rest_is_not_counted_as_good(checked_by):
    """The first answers are all right, and they are all that there would be time for."""
    words = ["yes"] * 600 + ["no"] * 600
    result = checked_by("slow", words, "load.rate=600", "slo={e2e_ms: 60000, attainment: 0.9}")
    answers, slo = result.summary["answers"], result.summary["slo"]
    assert answers["checked"] + answers["unchecked"] == 1200
    assert (result.records["check"] == "unchecked").sum() == answers["unchecked"] > 600
    assert slo["interval"][0] < 0.5 < slo["interval"][1]
    assert (slo["attainment"], slo["result"]) == (pytest.approx(0.5, abs=0.1), "fail")
    assert "took a sample" in findings(result)["answers_sampled"]


def test_a_check_that_crashes_costs_only_its_own_answer(checked_by):
    result = checked_by("deadly", ["yes", "no", "yes", "yes"])
    assert list(result.records["check"]) == ["passed", "wrong", "passed", "passed"]
    assert "crashed" in json.dumps(result.summary["answers"]["reasons"])
