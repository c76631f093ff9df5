"""Opt-in: set TOKENSTORM_TEST_VLLM to a folder whose bin/vllm can serve on this machine."""

import os

import pytest

from tests.support.folders import warned

VENV = os.environ.get("TOKENSTORM_TEST_VLLM")


@pytest.mark.skipif(not VENV, reason="opt-in: set TOKENSTORM_TEST_VLLM (see docs/development.md)")
@pytest.mark.timeout(900)
def test_vllm_co_scheduled_with_metrics_cancellations_and_two_choices(smol, run):
    arguments = (
        "--dtype, float32, --max-model-len, 2048, --max-num-seqs, 8, --max-num-batched-tokens, 512"
    )
    settings = ["serve.engine=vllm", f"serve.model={smol}", "serve.gpus=0", f"serve.venv={VENV}"]
    settings += [
        f"serve.args=[{arguments}, --enforce-eager]",
        "load.concurrency=2",
        "load.requests=10",
    ]

    plain = run(
        None,
        *settings,
        "target.api=completions",
        "dataset.input_tokens=300",
        "dataset.prefix_tokens=256",
    ).summary
    assert plain["server"]["output_tokens"] == plain["tokens"]["output"] == 40
    assert plain["server"]["prompt_tokens"] == plain["tokens"]["input"] == 3000
    assert plain["server"]["prefix_cache_hit_share"] > 0.5
    assert plain["server"]["running"]["max"] >= 1
    assert not warned(plain, "The server count")

    result = run(
        None, *settings, "target.n=2", "load.cancel.fraction=0.4", "dataset.output_tokens=8"
    )
    counts, records = result.summary["requests"], result.records
    assert 0 < counts["cancelled"] == 10 - counts["ok"]
    assert set(records["output_tokens"][records["status"] == "ok"]) == {16}

    for other in ("target.api=responses", "target.api=messages", "target.stream=false"):
        assert run(None, *settings, other).summary["requests"]["ok"] == 10
