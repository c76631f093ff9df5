"""An unknown key gets the key that was meant, and never one that only looks like it."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.scenario.keys import all_keys
from orchestrator.scenario.read import build, nested
from orchestrator.scenario.suggestions import key_for_flag


def suggested(key):
    with pytest.raises(InputError, match="is not a scenario key") as raised:
        build(nested(key, 1))
    found = re.search(r"Did you mean (.*)\?", str(raised.value))
    return found and found[1]


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("dataset.prompt_tokens", "dataset.input_tokens"),
        ("target.max_tokens", "dataset.output_tokens"),
        ("dataset.max_tokens", "dataset.output_tokens"),
        ("dataset.mix.a.max_tokens", "dataset.mix.a.output_tokens"),
        ("slo.tbt_ms", "slo.tpot_ms or slo.max_itl_ms"),
        ("slo.ttft", "slo.ttft_ms"),
        ("slo.latency", "slo.e2e_ms"),
        ("load.time", "load.duration"),
        ("load.duration_s", "load.duration"),
        ("load.users", "load.concurrency"),
        ("load.warm_up", "load.warmup"),
        ("output.path", "output.dir"),
        ("dataset.file", "dataset.path"),
        ("dataset.model", "target.model"),
        ("target.duration", "load.duration"),
        ("target.temperature", "target.extra_body.temperature"),
        ("dataset.max_output_tokens", "dataset.filter.max_output_tokens"),
        ("dataset.total_tokens", None),
        ("dataset.filter.min_total_tokens", None),
        ("load.max", None),
        ("load.states_file", None),
        ("slo.tps", None),
    ],
)
def test_common_names_map_by_meaning(key, meant):
    assert suggested(key) == meant


@pytest.mark.parametrize(
    ("flag", "key"),
    [
        ("--url", "target.url"),
        ("--model", "target.model"),
        ("--users", "load.concurrency"),
        ("--duration", "load.duration"),
        ("--concurency", "load.concurrency"),
        ("--load.rate", "load.rate"),
        ("--verbose", None),
    ],
)
def test_a_flag_maps_to_its_key(flag, key):
    assert key_for_flag(flag) == key


@given(st.sampled_from([key for key in all_keys() if len(key.rpartition(".")[2]) > 5]), st.data())
def test_a_doubled_letter_gets_the_key(key, data):
    at = data.draw(st.integers(key.rfind(".") + 1, len(key) - 1))
    assert key in suggested(key[:at] + key[at] + key[at:]).split(" or ")
