"""The figures of a run that the gate compares, each with its noise within that run."""

import math
from dataclasses import dataclass, replace
from itertools import product

from orchestrator.judge.intervals import SECTIONS, t_value
from orchestrator.judge.slo import tenant_name
from orchestrator.scenario.schema import limits_text
from orchestrator.store.manifest import Manifest
from orchestrator.store.summary import (
    METRIC_NAMES,
    PERCENTILES,
    Figures,
    Headline,
    Intervals,
    SloFigures,
    Summary,
)

_LATENCIES = ("ttft_from_due", "tpot", "e2e_from_due")
FEWEST_SAMPLES, _MOST_TURNS = 5, 8
# With no interval, we take so many requests to be worth one independent sample. A steady run lacks
# one because its requests are too correlated; one with stages or a trace never has one.
_CORRELATION_IF_STEADY, _CORRELATION = 50, 5
_FEWEST_OF_A_TENANT = 50  # for the gate to wait on its figures
_FEWEST_FOR_P99_9 = 5000
LEAST_SHARE = 1e-3  # a smaller one is tested as this, since the tests take logarithms
_MISSES_PER_LATENCY = 10  # latencies that are 1% higher give about 10% more misses


@dataclass(frozen=True)
class Measure:
    title: str
    value: float
    noise: float | None  # the standard error of its logarithm within the run; None if unknown
    higher_is_better: bool = False
    is_share: bool = False
    in_doubt: bool = False  # our own delay could have moved it
    chief: bool = False  # the gate passes only if it rules out a step
    optional: bool = False  # so few requests gave it that the next result may lack it
    sensitivity: float = 1  # its noise between results, as a multiple of a latency's
    requests_beyond: float = math.inf  # a percentile
    needs_accept: bool = False  # a step for the worse never becomes the level by itself

    @property
    def sign(self) -> int:
        return -1 if self.higher_is_better else 1

    @property
    def log(self) -> float:
        """Signed, so that more is worse."""
        return self.sign * math.log(max(self.value, LEAST_SHARE) if self.is_share else self.value)


def _served_share(title: str, share: float, noise: float) -> Measure:
    return Measure(title, share, noise, True, True, sensitivity=0, needs_accept=True)


def run_measures(summary: Summary, manifest: Manifest) -> dict[str, Measure]:
    verdict, answered, slo = summary.verdict, summary.answered, summary.slo
    correlation: float = _CORRELATION_IF_STEADY if manifest.steady else _CORRELATION
    if verdict.server == "queue_grew":
        correlation = math.inf if manifest.steady else _CORRELATION_IF_STEADY
    # A prediction's intervals hold the twin's error, which is no noise between two predictions.
    intervals = Headline(*[Intervals()] * 5) if summary.predicted else summary.intervals_ms
    measures = (
        {}
        if summary.tenants_differ
        else latency_measures(summary.latency_ms, intervals, correlation)
    )
    # A growing queue makes latencies grow with the run. The server's speed then shows in its output.
    queued = verdict.server == "queue_grew" and manifest.steady
    for name, measure in measures.items():
        in_doubt = not verdict.can_use(f"latency_ms.{name}")
        measures[name] = replace(measure, in_doubt=in_doubt, chief=measure.chief and not queued)
    measures |= _tenant_measures(summary, correlation, queued=queued)
    for turn, group in list(summary.groups.get("turn", {}).items())[:_MOST_TURNS]:
        # A failed turn ends its conversation, so the pooled figures flatter a failing server.
        if (ttft := group.latency_ms.ttft_from_due).count >= FEWEST_SAMPLES and ttft.p50:
            measures[f"turn.{turn}"] = Measure(
                f"{METRIC_NAMES['ttft_from_due']} p50 of turn {turn}, ms",
                ttft.p50,
                _spread(ttft),
                in_doubt=not verdict.can_use("latency_ms.ttft_from_due.p50"),
                optional=ttft.count < 4 * FEWEST_SAMPLES,
            )
    if tokens_per_s := summary.throughput.output_tokens_per_s:
        # An open loop's throughput is what we offered; a closed loop's is as noisy as its latency.
        pace = measures.get("e2e_from_due.p50")
        noise = pace.noise if pace and manifest.closed_loop else None
        noise = 0.5 / math.sqrt(answered) if queued else noise
        measures["tokens"] = Measure("Output tokens/s", tokens_per_s, noise, True, chief=queued)
    measures["successes"] = _successes(
        "Successes", answered - summary.answers.bad, summary.demanded, summary
    )
    if checked := summary.answers.checked:  # this also falls with answers that meet our length
        unseen = summary.answers.cut_at_length
        measures["whole_answers"] = replace(
            _successes("Answers within our length", checked - unseen, checked, summary),
            optional=True,
        )
    if with_ttft := summary.latency_ms.ttft.count:  # TTFT and TPOT say nothing of the others
        streamed = min(1, with_ttft / answered) if summary.found("not_streamed") else 1
        noise = math.sqrt((1 - streamed) / with_ttft)
        measures["streamed"] = _served_share("Streamed", streamed, noise)
    return measures | _attainment(summary, slo)


def _successes(title: str, good: int, count: int, summary: Summary) -> Measure:
    share, answers = min(1, max(0, good / count)), summary.answers
    sampled = (
        (answers.checked or 0) / (answers.checked + answers.unchecked)
        if answers.checked and answers.unchecked
        else 1
    )
    return _served_share(title, share, math.sqrt((1 - share) / max(1, good * sampled)))


def _attainment(summary: Summary, slo: SloFigures | None) -> dict[str, Measure]:
    if slo is None or slo.attainment is None or not slo.limits:
        return {}
    share = max(slo.attainment, LEAST_SHARE)
    width = slo.interval[1] - slo.interval[0] if slo.interval and not summary.predicted else None
    measure = Measure(
        f"Attainment of {limits_text(slo.limits)}",
        slo.attainment,
        None if width is None else width / share / 2 / t_value(SECTIONS - 1),
        higher_is_better=True,
        is_share=True,
        in_doubt=not summary.verdict.can_use("slo"),
        sensitivity=_MISSES_PER_LATENCY * (1 - share),
    )
    return {f"attainment.{slo.limits}": measure}


def _tenant_measures(summary: Summary, correlation: float, *, queued: bool) -> dict[str, Measure]:
    """A small tenant's loss would vanish among the others' requests.

    Where tenants differ, these take the place of the joint latencies, and so are the chief ones.
    """
    groups, each = summary.groups.get("dataset", {}), dict[str, dict[str, Measure]]()
    for name, group in groups.items() if len(groups) > 1 else ():
        own = each[name] = {}
        intervals = None if summary.predicted else group.intervals_ms
        latencies = latency_measures(
            group.latency_ms, intervals or Headline(*[Intervals()] * 5), correlation
        )
        is_small = group.ok < _FEWEST_OF_A_TENANT
        for key, measure in latencies.items() if group.ok >= FEWEST_SAMPLES else ():
            if key.endswith(("p50", "p99")):
                own[key] = replace(
                    measure,
                    in_doubt=not summary.verdict.can_use(f"latency_ms.{key}"),
                    chief=measure.chief and summary.tenants_differ and not (queued or is_small),
                    optional=is_small,
                )
        if group.judged:
            own["successes"] = replace(
                _successes("Successes", group.right, group.judged, summary), optional=is_small
            )
    for name, slo in summary.tenants.items() if len(summary.tenants) > 1 else ():
        each[name] = each.get(name, {}) | {
            key: replace(m, optional=True) for key, m in _attainment(summary, slo).items()
        }
    for name, chain in summary.chains.items():
        if (took := chain.duration_ms).count >= FEWEST_SAMPLES and took.p50:
            noise = _spread(took) / math.sqrt(max(1, took.count / correlation))
            each[name] = each.get(name, {}) | {
                "session.p50": Measure("Session p50, ms", took.p50, noise)
            }
    return {
        f"tenants.{name}.{key}": replace(measure, title=f"{tenant_name(name)}: {measure.title}")
        for name, own in each.items()
        for key, measure in own.items()
    }


def latency_measures(
    latencies: Headline[Figures], intervals: Headline[Intervals], correlation: float = math.inf
) -> dict[str, Measure]:
    measures = {}
    # TTFT and TPOT add up to the end-to-end time, whose own noise is mostly that of the lengths.
    chief = _LATENCIES[:2] if latencies.ttft_from_due.p50 else _LATENCIES[2:]
    for metric, percentile in product(_LATENCIES, (*Intervals.__struct_fields__, "p99_9")):
        latency, noise = getattr(latencies, metric), None
        rare = percentile == "p99_9"
        if not (figure := getattr(latency, percentile)) or (
            rare and latency.count < _FEWEST_FOR_P99_9
        ):
            continue
        if (interval := getattr(getattr(intervals, metric), percentile, None)) and interval[0]:
            noise = math.log(interval[1] / interval[0]) / 2 / t_value(SECTIONS - 1)
        elif percentile == "p50":
            noise = _spread(latency) / math.sqrt(max(1, latency.count / correlation))
        measures[f"{metric}.{percentile}"] = Measure(
            f"{METRIC_NAMES[metric]} {percentile.replace('_', '.')}, ms",
            figure,
            noise,
            chief=percentile == "p50" and metric in chief,
            optional=rare,
            requests_beyond=latency.count * (1 - PERCENTILES[percentile] / 100),
        )
    return measures


def _spread(latency: Figures) -> float:
    """The standard deviation of the logarithm of one request's latency."""
    return math.log((latency.p90 or 1) / (latency.p50 or 1)) / 1.28
