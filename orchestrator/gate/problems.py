"""What fails the gate, or forbids a comparison, whatever the measures say."""

from functools import partial
from typing import Literal

from scipy import special

from orchestrator.errors import Exit
from orchestrator.gate.comparison import Comparison, TenantResult
from orchestrator.gate.levels import FLAGGED
from orchestrator.gate.likeness import lost_cache, setup_changes, unlike_work
from orchestrator.gate.outcomes import Sample
from orchestrator.judge.slo import tenant_name
from orchestrator.store.verdict import SloResult, Verdict

_LEAST_UNANSWERED, _FAR_MORE, _BY_CHANCE = 0.02, 10, 0.001


def note_problem(result: Comparison, point: str, code: Exit, text: str) -> bool:
    result.problems.append((code, f"{f'At {point}: ' if point else ''}{text.rstrip('.')}."))
    return False


def check_point(result: Comparison, point: str) -> bool:
    """Notes a point's problems, and returns whether its measures can be compared."""
    problem = partial(note_problem, result, point)
    before, after = (each.points.get(point, []) for each in (result.baselines[-1], result.new))
    if wrong := [sample for sample in after if sample.exit_code == Exit.MISSED]:
        return problem(Exit.MISSED, wrong[0].problem or "")  # whatever the baseline is
    if not after or not before:
        side = "new result" if before else "baseline"
        return problem(Exit.INVALID, f"The point is missing from the {side}")
    base_problem = next((sample.problem for sample in before if sample.problem), None)
    failed_before = any(sample.exit_code == Exit.TARGET_FAILED for sample in before)
    for sample in sorted(after, key=lambda sample: -sample.exit_code):
        if sample.exit_code == Exit.TARGET_FAILED and not failed_before:
            return problem(Exit.TARGET_FAILED, f"Newly failed: {sample.problem}")
        if sample.problem:
            return problem(Exit.INVALID, f"The new result cannot be used: {sample.problem}")
    if base_problem:
        return problem(Exit.INVALID, f"The baseline cannot be used: {base_problem}")

    workload, others = setup_changes(before[0], after[0])
    result.changes += others
    if workload:
        return problem(Exit.INVALID, f"The workloads differ: {'; '.join(workload)}")
    if unlike := unlike_work(before, after) or unlike_work(
        result.baselines[0].points[point], after
    ):
        result.unlike = True
        return problem(Exit.INVALID, unlike)
    recent = [each.points[point] for each in result.baselines[-FLAGGED:]]
    if lost := lost_cache([recent, [result.baselines[0].points[point]]], after):
        result.unlike = True
        problem(Exit.MISSED, lost)
    if broken := _newly_broken(recent, after):
        result.unlike = True
        problem(Exit.MISSED, broken)
    if overloaded := _newly_overloaded(recent, after):
        problem(Exit.MISSED, overloaded)
    tenants = [name for name in after[0].slos if name is not None and len(after[0].slos) > 2]
    missed = [name for name in (*tenants, None) if _is_newly_missed(recent, after, name)]
    result.slos += [
        _tenant_result(point, name, before[0], after, name in missed) for name in tenants
    ]
    for name in () if overloaded else [name for name in missed if name is not None] or missed:
        whose = "The SLO" if name is None else f"The SLO of {tenant_name(name)}"
        problem(Exit.MISSED, f"{whose} was met before, and is now missed")
    return True


def _tenant_result(
    point: str, name: str, before: Sample, after: list[Sample], is_new_miss: bool
) -> TenantResult:
    def result(sample: Sample) -> SloResult:
        return sample.verdict.tenants[name].result if sample.verdict else "inconclusive"

    results = set(map(result, after))
    alike = before.slos.get(name) == after[0].slos[name]
    now = results.pop() if len(results) == 1 else "inconclusive"
    return TenantResult(point, name, result(before) if alike else None, now, is_new_miss)


def check_measures(result: Comparison, point: str) -> None:
    """Notes those that the baseline has and the new result lacks."""

    def titles(repeats: list[Sample]) -> dict[str, str]:
        """An attainment stands for any other, since `report` may judge by other limits."""
        return {
            name.partition(".{")[0]: measure.title
            for name, measure in repeats[0].measures.items()
            if all(name in sample.measures for sample in repeats)
        }

    before = result.baselines[-1].points[point]
    old, new = titles(before), titles(result.new.points[point])
    optional = {name for s in before for name, measure in s.measures.items() if measure.optional}
    if not (lost := [name for name in old if name not in new and name not in optional]):
        return
    result.unlike = True
    if any(name.endswith(("ttft_from_due.p50", "tpot.p50")) for name in lost):
        note_problem(result, point, Exit.MISSED, "Answers are no longer streamed")
    else:  # a regression may be the cause, and must not be hidden
        code = Exit.MISSED if result.exit_code == Exit.MISSED else Exit.INVALID
        note_problem(result, point, code, f"The new result lacks {'; '.join(old[n] for n in lost)}")


def _newly_broken(before: list[list[Sample]], after: list[Sample]) -> str | None:
    """Faults that the last results hardly had, so that their noise says nothing of them."""
    earlier = [sample for repeats in before for sample in repeats]
    if all(each.buffered for each in after) and not any(each.buffered for each in earlier):
        return "Tokens now come in bursts, so something buffers the stream"
    for tenant in ("", *after[0].by_tenant):
        (old, old_all), (new, new_all) = (_unanswered(side, tenant) for side in (earlier, after))
        far_more = new > new_all * max(_LEAST_UNANSWERED, _FAR_MORE * old / max(1, old_all))
        if (
            far_more
            and special.bdtrc(new - 1, old + new, new_all / (old_all + new_all)) <= _BY_CHANCE
        ):
            return (
                f"{new:,} of {new_all:,} requests{f' of {tenant}' * bool(tenant)} got no good answer, "
                f"against {old:,} of {old_all:,} before"
            )
    return None


def _unanswered(samples: list[Sample], tenant: str) -> tuple[int, int]:
    """Also of how many."""
    counts = [
        each.by_tenant.get(tenant, (0, 0))
        if tenant
        else (each.unanswered, each.requests + each.unanswered)
        for each in samples
    ]
    return sum(each[0] for each in counts), sum(each[1] for each in counts)


def _newly_overloaded(before: list[list[Sample]], after: list[Sample]) -> str | None:
    """How the server fails to keep up with a load that it took in one of the last results."""

    def overloaded(repeats: list[Sample]) -> bool:
        return all(sample.verdict and sample.verdict.overloaded for sample in repeats)

    if overloaded(after) and not all(map(overloaded, before)):
        queued = any(sample.verdict and sample.verdict.server == "queue_grew" for sample in after)
        how = "its queue grows" if queued else "it keeps refusing requests"
        return f"The server no longer keeps up: {how}"
    return None


def _is_newly_missed(before: list[list[Sample]], after: list[Sample], tenant: str | None) -> bool:
    alike = [each for each in before if each[0].slos.get(tenant) == after[0].slos.get(tenant)]
    return all(_slo_was(sample, tenant) == "failed" for sample in after) and any(
        all(_slo_was(sample, tenant) == "met" for sample in each) for each in alike
    )


def _slo_was(sample: Sample, tenant: str | None) -> Literal["met", "failed"] | None:
    """A run too short to pass has still met its SLO, if it met its load."""
    verdict = sample.verdict or Verdict()
    slo = verdict.slo if tenant is None else verdict.tenants.get(tenant)
    if slo is None:
        return None
    if slo.result == "fail":
        return "failed"
    return (
        "met" if slo.result == "pass" or verdict.load == "met" or tenant in sample.within else None
    )
