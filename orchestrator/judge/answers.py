"""Whether the server's answers went wrong under load: canaries then, against canaries at idle."""

import math
from collections.abc import Iterator

from orchestrator.console import counted, percent
from orchestrator.findings import Finding
from orchestrator.store.manifest import CanaryCounts
from orchestrator.store.summary import Canaries

CHANCE = 0.001  # of a false alarm, in each of two tests
_MOST_WRONG_AT_IDLE, _FEWEST_AT_IDLE = 0.25, 4
_FIGURES = ("canaries",)


def is_able(idle: CanaryCounts) -> bool:
    """Whether the model repeats a canary's code well enough at idle for wrong ones to mean anything."""
    return idle.before >= _FEWEST_AT_IDLE and idle.wrong_before <= _MOST_WRONG_AT_IDLE * idle.before


def rose(answered: int, wrong: int, idle: CanaryCounts) -> bool:
    """Whether more were wrong under load than at idle, beyond chance.

    Damage may outlast the load, so the idle canaries from before it are also compared on their own.
    """
    before = idle.before, idle.wrong_before
    both = idle.before + idle.after, idle.wrong_before + idle.wrong_after
    return min(_by_chance(answered, wrong, *each) for each in (before, both)) < CHANCE


def _by_chance(answered: int, wrong: int, idle: int, wrong_at_idle: int) -> float:
    """Fisher's exact test: how likely it is that so few of all the wrong ones fell among the idle."""

    def ways(of: int, chosen: int) -> float:
        return math.lgamma(of + 1) - math.lgamma(chosen + 1) - math.lgamma(of - chosen + 1)

    total = wrong + wrong_at_idle
    among_idle = range(max(0, total - answered), wrong_at_idle + 1)
    every = ways(answered + idle, total)
    return sum(math.exp(ways(idle, n) + ways(answered, total - n) - every) for n in among_idle)


def canary_findings(found: Canaries | None, idle: CanaryCounts | None) -> Iterator[Finding]:
    if found is None or idle is None:
        return
    remedy = "Its latencies mean little until that is fixed; output.text=true keeps the answers."
    if found.crossed:
        message = f"WRONG ANSWERS: {counted(found.crossed, 'answer')} held another request's code."
        yield Finding("answers_crossed", message, remedy, "missed", _FIGURES)
    share = percent(found.wrong / found.answered if found.answered else None)
    shares = f"{found.wrong:,} of {found.answered:,} canaries ({share}) were wrong under load"
    shares += f", and {found.idle_wrong:,} of {found.idle_sent:,} at idle"
    if not is_able(idle):
        repeated = f"{idle.before - idle.wrong_before} of {counted(idle.before, 'code')}"
        message = f"The model repeated only {repeated} at idle, so wrong canaries get no verdict."
        remedy = "Try natural prompts, or longer answers."
        yield Finding("canaries_unjudged", message, remedy, figures=_FIGURES)
    elif rose(found.answered, found.wrong, idle):
        yield Finding("answers_wrong", f"WRONG ANSWERS: {shares}.", remedy, "missed", _FIGURES)
    elif (found.wrong and not found.idle_wrong and not found.crossed) or not found.answered:
        remedy = "Raise load.canaries, or run for longer."
        yield Finding("canaries_unjudged", f"{shares}: too few to tell.", remedy, figures=_FIGURES)
