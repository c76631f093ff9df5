"""Calibrations of simulated servers, in virtual time."""

import numpy as np
import pytest
from msgspec.structs import replace

from orchestrator.calibration.joining import joining_of
from orchestrator.calibration.runs import experiment_of
from orchestrator.errors import InputError
from orchestrator.reducer.reduce import analysis_of
from orchestrator.reports.calibration import twin_page
from orchestrator.reports.page import write_page
from orchestrator.scenario.schema import TwinKeys
from orchestrator.steps.timings import open_at
from orchestrator.store.folder import Folder
from orchestrator.store.twin import Bound
from orchestrator.twin.replay import replay
from orchestrator.twin.traffic import Traffic
from tests.support import gpu_twins
from tests.support.browser import check
from tests.support.cases.case import single_requests
from tests.support.twins import calibrated, virtual_sender
from tests.support.virtual import engine
from workers.engine.scheduler import Engine
from workers.engine.service import Service

SMALL = {"step_ms": 20, "decode_ms": 0.5, "context_ns": 300, "prefill_ms": 0.2, "max_batch": 12}


def most_open(records):
    sent, ended = (np.array([getattr(r, name) for r in records]) for name in ("sent_ns", "end_ns"))
    return open_at(sent, ended, sent).max()


def test_it_finds_the_costs_and_limits_within_its_time():
    flags = SMALL | {"batch_tokens": 256, "kv_tokens": 5000, "entry_ms": 8, "block_tokens": 32}
    twin, records = calibrated(flags, budget_s=90, context=2048)
    model, costs = twin.model, twin.model.costs
    assert (twin.problems, twin.warnings) == ([], [])
    assert (model.scheduling, model.admission) == ("mixed", "prompt")
    assert (model.max_streams, model.block_tokens) == (Bound(12, True), 32)
    assert (model.kv_tokens.reached, model.batch_tokens.reached) == (True, True)
    sizes = model.kv_tokens.value, model.cache_tokens.value, model.batch_tokens.value
    assert sizes == pytest.approx((5000, 5000, 256), rel=0.08)
    assert costs.decoding_ns(10, 4000) / 1e6 == pytest.approx(26.2, rel=0.02)
    assert (costs.prefill_ns / 1e6, model.entry_ms) == pytest.approx((0.2, 8), rel=0.15)
    assert (records[-1].end_ns - records[0].sent_ns) / 1e9 < 90
    assert max(r.input_tokens + r.output_tokens for r in records) <= 2048
    assert [each.name for each in twin.checks] == ["Long prompts", "Long answers", "Saturated"]


@pytest.mark.parametrize("late", [0, 1, 2])
@pytest.mark.parametrize("scheduling", ["mixed", "prefill_first"])
def test_the_order_of_tokens_shows_how_a_newcomer_joins(scheduling, late):
    traffic = Traffic.of(np.array([0, 0.3, 0.75, 1.2, 1.6]), [20] * 5, np.array([99, 2, 2, 2, 2]))
    with virtual_sender(SMALL | {"scheduling": scheduling, "late_steps": late}) as (sender, _):
        found = joining_of([sender.send("", "beside", traffic, 10)])
    assert (found.most_late_steps, found.schedulings[-1]) == (late, scheduling)


@pytest.mark.slow
def test_it_finds_prefill_first_reserved_answers_and_no_cache(tmp_path):
    flags = {"scheduling": "prefill_first", "admission": "answer", "cache_tokens": 0}
    twin = calibrated(SMALL | flags | {"kv_tokens": 6000, "max_batch": 32}, context=4096)[0]
    write_page(Folder.at(str(tmp_path)), twin_page(replace(twin, served="<img src=x>")))
    assert "Predicted beside measured" in check(tmp_path, tmp_path, charts=4)
    model = twin.model
    assert (model.scheduling, model.admission) == ("prefill_first", "answer")
    assert (model.cache_tokens, model.kv_tokens.value) == (
        Bound(0, True),
        pytest.approx(6000, rel=0.05),
    )


@pytest.mark.slow
def test_a_cost_that_only_large_steps_show_is_carried_on_past_the_token_budget():
    """A step takes 20 ms, or 0.12 ms a token if that is more."""
    flags = {"step_ms": 20, "decode_ms": 0, "prefill_ms": 0.12, "batch_tokens": 512, "max_batch": 8}
    case = replace(single_requests((1, 1), (1, 1)), shape=("roofline", 1, 1))
    twin = calibrated(flags, case.new_service, budget_s=60, context=4096)[0]
    times = replay(Traffic.of(0, [4000], 1), twin.model.settings(TwinKeys(batch_tokens=4096)))
    assert times.ms["ttft_ms"][0] == pytest.approx(480, rel=0.1)


@pytest.mark.slow
def test_it_stays_within_a_concurrency_and_an_untold_context_and_says_what_it_never_reached():
    twin, records = calibrated(SMALL | {"kv_tokens": 3000, "max_batch": 64}, budget_s=60, cap=5)
    assert (most_open(records), twin.model.max_streams, twin.problems) == (5, Bound(5, False), [])
    assert [r.http_status for r in records if r.status != "ok"] in ([400], [400] * 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replicas", "routing", "slots"),
    [(2, "round_robin", 12), (5, "least_busy", 12), (2, "least_busy", 1)],
)
def test_a_pool_gets_no_twin(replicas, routing, slots):
    twin = calibrated(
        SMALL | {"replicas": replicas, "routing": routing, "max_batch": slots},
        budget_s=100,
        context=4096,
    )[0]
    assert "several engines stand behind this address" in twin.problems[0]


class Stalling(Engine):
    def _begin_step(self):
        turn = self._end_ps // 10**13
        super()._begin_step()
        self._end_ps += 10**12 * (self._end_ps // 10**13 > turn)

    def _count_quiet_steps(self):
        return 0


class BatchingWhole(Engine):
    def _plan_prompts(self, budget, *, admit):
        return super()._plan_prompts(budget, admit=admit and not self._endings)


class ShortestFirst(Engine):
    def add(self, job, now_ns):
        super().add(job, now_ns)
        for each in sorted(self.waiting, key=lambda each: each.prompt_tokens):
            self.waiting.move_to_end(each)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "field", "words"),
    [
        (Stalling, "problems", "stood still"),
        (BatchingWhole, "problems", "until the running ones have ended"),
        (ShortestFirst, "warnings", "out of turn"),
    ],
)
def test_what_no_twin_does_is_named(kind, field, words):
    def new_service(settings):
        service = Service(settings)
        service.replicas[0].engine = kind(settings.costs(), settings.limits())
        return service

    twin = calibrated(SMALL, new_service, budget_s=80, context=1024)[0]
    assert words in str(getattr(twin, field))


@pytest.mark.slow
def test_it_backs_off_at_a_full_queue_and_gives_up_at_a_rate_limit():
    twin, records = calibrated(SMALL | {"max_queue": 6}, budget_s=60, context=2048)
    assert (twin.problems, "HTTP 503" in twin.warnings[0]) == ([], True)
    assert sum(r.status != "ok" for r in records) < 10
    twin, records = calibrated(SMALL | {"quota_requests": 3}, budget_s=60, context=2048)
    assert "kept refusing" in twin.problems[-1]
    assert sum(r.status != "ok" for r in records) < 20


@pytest.mark.slow
def test_a_run_of_the_server_joins_the_fit_and_one_of_another_does_not(run_virtual):
    def experiment(name, **flags):
        lengths = "dataset={input_tokens: {min: 3000, max: 6000}, output_tokens: 40}"
        result = run_virtual(
            None, engine(**SMALL | flags), lengths, "load={concurrency: 3, requests: 30}"
        )
        return experiment_of(name, analysis_of(result._folder))

    twin = calibrated(
        SMALL, budget_s=60, context=1024, runs=[experiment("own"), experiment("other", step_ms=90)]
    )[0]
    assert 5000 < twin.probed.request_tokens <= 6040
    assert [warning.partition(":")[0] for warning in twin.warnings] == ["other is left out"]


def test_a_run_of_several_replicas_is_refused(run_virtual):
    result = run_virtual(None, "serve.replicas=2", "load.requests=2")
    with pytest.raises(InputError, match="went to several replicas"):
        experiment_of("run", analysis_of(result._folder))


@pytest.mark.slow
def test_a_real_gpus_run_predicts_it_under_another_batch_limit():
    twin = gpu_twins.twin_of(gpu_twins.tensward("gemma-default"))
    errors = gpu_twins.errors(
        twin, gpu_twins.tensward("gemma-cap48"), slice(192, -96), max_streams=48
    )
    assert twin.problems == []
    assert all(abs(error) < 0.1 and held for error, held in errors.values()), errors


@pytest.mark.slow
def test_runs_of_one_length_are_refused():
    rows = gpu_twins.memory_gap_rows("llama-2-7b")
    alike = [r for r in rows if r["output_len"] == "130" and r["max_num_seqs"] in ("64",)]
    assert "too much alike" in gpu_twins.twin_of(*map(gpu_twins.memory_gap, alike)).problems[-1]
