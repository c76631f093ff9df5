"""One point of a sweep or a search, with its result."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from msgspec.structs import asdict

from orchestrator.console import shown
from orchestrator.errors import Exit
from orchestrator.findings import Finding
from orchestrator.store.diagnosis import Cause
from orchestrator.store.summary import Summary
from orchestrator.store.verdict import LoadResult, Verdict
from orchestrator.study.capacity import Capacity
from orchestrator.study.grid import VARIANT
from orchestrator.study.series import Point
from workers.model.target import Json

_OF_A_SEARCH = ["capacity", "low", "high", "limited_by", "output_tokens_per_s", "capacity_per_gpu"]
_OF_A_SEARCH += ["estimate", "gpus", "cost_per_million_output_tokens", "wrong_answers_at"]
_OF_A_SEARCH += ["predicted"]
OWN_RATE = re.compile(r"dataset\.(?:mix|chains)\.(.+)\.rate")  # the key of a tenant's
_FLAG = re.compile(r"serve\.(?:(prefill|decode)\.)?flags\.(.+)")
_NEAR, _AS_LONG = 0.8, 0.85
# A point with one of these findings did other work than the rest, and so cannot win.
OTHER_WORK = ("prompts_truncated", "little_transferred")
LESS_WORK = (*OTHER_WORK, "answers_short")  # where requests are counted, and not tokens
_LATENCIES = ("ttft", "ttft_from_due", "tpot", "itl", "e2e")


@dataclass(frozen=True)
class PointResult:
    """A point with its result: a run's summary, a search's capacity, or neither."""

    point: Point
    summary: Summary | None
    capacity: Capacity | None
    mark: str = ""  # see `look_alike_marks`
    best: bool = False
    ranked_per_gpu: bool = False
    findings: tuple[Finding, ...] = ()  # a search's are those of its point at the capacity
    unfair: str | None = None  # see `with_unfair_marks`
    highest_met: Summary | None = None  # of a search's runs

    @property
    def label(self) -> str:
        point = self.point
        if point.stage == "final":
            return f"{self.setting_label}, final {point.repeat}"
        return self.setting_label + f" #{point.repeat}" * (point.repeat > 1)

    @property
    def setting_label(self) -> str:
        """What its repeats have in common."""
        settings = self.point.settings
        if self.point.is_start:
            loads = {k: v for k, v in settings.items() if k == VARIANT or k.startswith("load.")}
            return ", ".join(filter(None, ["start", label_of(loads)]))
        return (label_of(settings) or "run") + self.mark

    @property
    def verdict(self) -> Verdict:
        """A run's. For any other point it vouches for nothing."""
        return self.summary.verdict if self.summary else Verdict()

    @property
    def causes(self) -> list[Cause]:
        """Of a run's misses, or of those above a search's capacity."""
        diagnosis = (result := self.summary or self.capacity) and result.diagnosis
        return diagnosis.causes if diagnosis else []

    @property
    def exit_code(self) -> int | None:
        """`report` may have judged the run by another SLO since series.json was written."""
        if self.summary and self.point.exit_code != Exit.INTERRUPTED:
            return self.summary.exit_code
        return self.point.exit_code

    @property
    def load(self) -> LoadResult:
        if self.capacity and self.exit_code == Exit.OK:
            return self.capacity.load
        return "unknown" if self.exit_code == Exit.INTERRUPTED else self.verdict.load

    @property
    def layout(self) -> str:
        """What it has in common with the points that differ only in their load."""
        own = self.point.settings.items()
        return (
            str(
                [
                    each
                    for each in own
                    if not (each[0].startswith(("load.", "seed")) or OWN_RATE.fullmatch(each[0]))
                ]
            )
            + self.mark
        )

    @property
    def wrong_answers(self) -> bool:
        return self.verdict.answers == "wrong" or bool(
            self.capacity and self.capacity.wrong_answers_at
        )

    @property
    def usable(self) -> bool:
        """Whether it gave figures. Doubt in a latency that decides nothing leaves them usable."""
        if self.summary is None:
            return self.capacity is not None and self.exit_code == Exit.OK
        return self.verdict.can_use("slo") and self.exit_code != Exit.INTERRUPTED

    @property
    def gpus(self) -> int | None:
        summary = self.summary or self.highest_met
        return summary.gpus.count if summary and summary.gpus else None

    @property
    def goodput_per_s(self) -> float | None:
        """None for a run that was stopped for its misses: only its first moments were good."""
        return None if self.verdict.ending == "clearly_failed" else self.seen_goodput_per_s

    @property
    def seen_goodput_per_s(self) -> float | None:
        """Good requests a second while it lasted: a run's own, or those at a search's limit."""
        if (summary := self.summary or self.highest_met) is None:
            return None
        if (found := self.capacity) and found.over != "concurrency":
            peak = found.replayed.peak_requests_per_s if found.replayed else 1
            return (found.estimate or found.low or 0) * peak
        return _steady_goodput_per_s(summary)

    @property
    def holds(self) -> bool:
        """Whether it met its SLO at that goodput. A tuning's points are too short to promise it."""
        met = self.verdict.load == "met" or self.verdict.limited_by == "not_steady"
        met |= self.capacity is not None and self.exit_code == Exit.OK
        return met and bool(self.goodput_per_s) and not (self.wrong_answers or self.unfair)

    @property
    def may_hold(self) -> bool:
        """It held, or it missed by so few requests that chance may be to blame."""
        verdict = self.verdict
        by_chance = verdict.slo and verdict.slo.reason == "too_short" and verdict.load == "missed"
        return self.holds or bool(by_chance and self.is_near_slo and not self.wrong_answers)

    @property
    def is_near_slo(self) -> bool:
        """Far past it, the few good requests are those of a run's first moments, and no rate."""
        slo = (
            self.summary.slo
            if self.summary and not (self.verdict.overloaded or self.unfair)
            else None
        )
        return self.holds or bool(slo and self.ran_to_its_end and (slo.attainment or 0) >= _NEAR)

    @property
    def is_in_doubt(self) -> bool:
        """Whether a fault of ours keeps it from saying anything about its setting."""
        return self.exit_code == Exit.INVALID and self.load == "unknown" and not self.holds

    @property
    def ran_to_its_end(self) -> bool:
        if self.capacity:
            return not self.capacity.outdone and self.capacity.low is not None
        return self.verdict.ending == "complete"

    @cached_property
    def cells(self) -> Json:
        """Its figures, under the names that sweep.csv gives them."""
        if self.capacity is not None:
            cells = _search_cells(self.capacity)
        else:
            cells = {} if self.summary is None else _run_cells(self.summary)
        if cells and self.point.stage:
            goodput, gpus = self.goodput_per_s, self.gpus
            each = goodput / gpus if goodput is not None and gpus else None
            cells |= {"gpus": gpus, "goodput_per_s": goodput, "goodput_per_s_per_gpu": each}
        return cells


def with_unfair_marks(rows: list[PointResult], codes: Collection[str]) -> list[PointResult]:
    """Marks each point that did less work than the others, with the finding among `codes` that says so."""

    def has(row: PointResult, code: str) -> bool:
        return any(finding.code == code for finding in _findings_of(row))

    def length(row: PointResult) -> float:
        own = row.summary or row.highest_met
        return (own.tokens.output or 0) / max(1, own.requests.ok) if own else 0

    whole = [row for row in rows if row.ran_to_its_end and (row.summary or row.highest_met)]
    usual = max(map(length, whole), default=0)

    def unfair(row: PointResult) -> str | None:
        for code in (code for code in codes if has(row, code)):
            if code == "answers_short":  # a model may end all of them early, whatever the setting
                if length(row) < _AS_LONG * usual:
                    return code
            elif not all(has(each, code) for each in whole):
                return code
        return None

    return [replace(row, unfair=unfair(row)) for row in rows]


def _findings_of(row: PointResult) -> Sequence[Finding]:
    return row.highest_met.findings if row.highest_met else row.findings


def _steady_goodput_per_s(summary: Summary) -> float | None:
    """A run's own goodput counts the requests that end in its window, which may miss a whole wave."""
    slo, rates, requests = summary.slo, summary.throughput, summary.requests
    kept_up = summary.state == "complete" and not (
        summary.verdict.overloaded or requests.unfinished
    )
    if not (kept_up and requests.ok) or (slo and slo.by_session):
        return slo.goodput_per_s if slo else rates.requests_per_s
    ok_per_s = rates.requests_per_s or 0
    if rates.output_tokens_per_s and summary.tokens.output and not requests.cancelled:
        ok_per_s = rates.output_tokens_per_s * requests.ok / summary.tokens.output
    good = (slo.attainment or 0) * (requests.ok + requests.failed) if slo else requests.ok
    return ok_per_s * min(1, good / requests.ok)


def name_of(key: str) -> str:
    if flag := _FLAG.fullmatch(key):
        return " ".join(filter(None, flag.groups()))
    return f"{own[1]} rate" if (own := OWN_RATE.fullmatch(key)) else key.rpartition(".")[2]


def label_of(settings: Json) -> str:
    return ", ".join(
        shown(value) if key == VARIANT else f"{name_of(key)} {shown(value)}"
        for key, value in settings.items()
    )


def _search_cells(found: Capacity) -> Json:
    low, high = found.interval or (None, None)
    rate, gpus, demand = found.output_tokens_per_s, found.gpus, found.demand
    return {name: getattr(found, name) for name in _OF_A_SEARCH} | {
        "interval_low": low,
        "interval_high": high,
        "output_tokens_per_s_per_gpu": rate and gpus and rate / gpus,
        "demand_replicas": demand and demand.replicas,
        "demand_gpus": demand and demand.gpus,
        "demand_cost_per_hour": demand and demand.cost_per_hour,
    }


def _economy_cells(summary: Summary) -> Json:
    """As InferenceX defines them. A user's speed is one over TPOT, so its p99 is the slow tail."""
    gpus, tpot, rates = summary.gpus, summary.latency_ms.tpot, summary.throughput
    count, cost = gpus and gpus.count, gpus and gpus.cost_per_million_output_tokens
    inputs, outputs = rates.input_tokens_per_s, rates.output_tokens_per_s
    both = inputs + outputs if inputs is not None and outputs else None
    return {
        "gpus": count,
        "input_tokens_per_s_per_gpu": inputs / gpus.count if gpus and inputs else None,
        "total_tokens_per_s_per_gpu": both / gpus.count if gpus and both else None,
        "input_tokens_per_s_per_prefill_gpu": gpus and gpus.input_tokens_per_s_per_prefill_gpu,
        "output_tokens_per_s_per_decode_gpu": gpus and gpus.output_tokens_per_s_per_decode_gpu,
        "tokens_per_s_per_user_p50": 1000 / tpot.p50 if tpot.p50 else None,
        "tokens_per_s_per_user_p99": 1000 / tpot.p99 if tpot.p99 else None,
        "cost_per_million_output_tokens": cost,
        "cost_per_million_total_tokens": cost and both and outputs and cost * outputs / both,
    }


def cache_hit_share(summary: Summary) -> float | None:
    """Of the prompts' tokens: by the answers' own counts, or else by the server's metrics."""
    if summary.tokens.cached is not None and summary.tokens.input:
        return summary.tokens.cached / summary.tokens.input
    return summary.server.prefix_cache_hit_share if summary.server else None


def _run_cells(summary: Summary) -> Json:
    slo = summary.slo
    return {
        "predicted": summary.predicted,
        "valid": summary.validity.valid,
        "planned": summary.requests.planned,
        "ok": summary.requests.ok,
        "failure_share": summary.failure_share,
        **asdict(summary.throughput),
        **{
            f"{metric}_{percentile}_ms": summary.latency_ms.figure(metric, percentile)
            for metric in _LATENCIES
            for percentile in ("p50", "p99")
        },
        "attainment": slo and slo.attainment,
        "goodput_per_s": slo and slo.goodput_per_s,
        "slo_result": slo and slo.result,
        "queue_growth_ms_per_s": summary.queue_growth_ms_per_s,
        "cache_hit_share": cache_hit_share(summary),
        "output_tokens_per_s_per_gpu": summary.gpus and summary.gpus.output_tokens_per_s_per_gpu,
        "unfinished": summary.requests.unfinished,
        "sustained_per_s": summary.overload and summary.overload.sustained_per_s,
        "bad_answers": summary.answers.bad,
        **_tenant_cells(summary),
        **_economy_cells(summary),
        **_interval_cells(summary),
    }


def _tenant_cells(summary: Summary) -> Json:
    return {
        f"{figure}.{name}": value
        for name, own in summary.tenants.items()
        for figure, value in (
            ("attainment", own.attainment),
            ("goodput_per_s", own.goodput_per_s),
            ("slo_result", own.result),
        )
        if len(summary.tenants) > 1
    }


def _interval_cells(summary: Summary) -> Json:
    """The ends of a prediction's intervals."""
    if (prediction := summary.prediction) is None:
        return {}
    ends = prediction.throughput | {
        f"{metric}_{percentile}_ms": interval
        for metric in _LATENCIES
        for percentile in ("p50", "p99")
        if (interval := prediction.latency_ms.get(metric, {}).get(percentile))
    }
    ends |= {"attainment": summary.slo.interval} if summary.slo and summary.slo.interval else {}
    return {
        f"{name}_{end}": value
        for name, both in ends.items()
        for end, value in zip(("low", "high"), both, strict=True)
    }
