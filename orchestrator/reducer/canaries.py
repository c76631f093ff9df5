"""Counts the canaries, under load and at idle."""

from orchestrator.reducer.analysis import Analysis
from orchestrator.store.summary import Canaries


def canaries_of(run: Analysis) -> Canaries | None:
    if (idle := run.manifest.idle_canaries) is None:
        return None

    def count(*verdicts: str) -> int:
        return run.requests.count(lambda r: r.measured & r.where("canary", *verdicts))

    crossed = run.requests.count(lambda r: r.where("canary", "crossed", "leaked"))
    wrong, answered = count("wrong", "crossed"), count("right", "wrong", "crossed")
    at_idle = idle.before + idle.after, idle.wrong_before + idle.wrong_after
    return Canaries(answered + count("unanswered"), answered, wrong, crossed, *at_idle)
