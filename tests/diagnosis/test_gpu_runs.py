"""Public runs of vLLM on real GPUs, whose causes are known from the engine's own counters."""

import pytest

from tests.support.gpu_runs import summary_of

CAUSES = {
    "tensward/gemma-cap48": "batch_full",
    "tensward/qwen8b-cap34": "batch_full",
    "tensward/olmo-kv-full": "kv_full",
    "tensward/olmo-kv-full-short": "kv_full",
    "tensward/long-prompts": "long_prompts",
    "llmservingsim/rtx4090-llama8b": "kv_full",
    "llmservingsim/pro6000-llama8b": "batch_full",
    "llmservingsim/pro6000-qwen30b-moe-dp2": "batch_full",
}
NO_QUEUE = ["gemma-default", "gemma-default-again", "gemma-fp8", "long-prompts"]
NO_QUEUE += ["qwen06b-1", "qwen06b-2", "qwen06b-3", "qwen06b-no-async"]


def causes(name, **options):
    return summary_of(name, "slo.ttft_ms=1000", **options).diagnosis.causes


@pytest.mark.parametrize(("name", "code"), CAUSES.items())
def test_the_known_cause_comes_first(name, code):
    assert causes(name)[0].code == code


@pytest.mark.parametrize("name", NO_QUEUE)
def test_a_run_with_no_queue_has_no_full_batch_or_cache(name):
    assert not {each.code for each in causes(f"tensward/{name}")} & {"batch_full", "kv_full"}


def test_streams_that_keep_no_step_give_the_same_cause():
    (cause,) = causes("tensward/gemma-cap48", spread=True)
    assert "Never more than 48 streams" in cause.evidence
