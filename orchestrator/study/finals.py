"""A tuning's answer. It rests on the final rounds alone, since the best of many points is too high."""

from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean

from orchestrator.judge.contrast import Contrast, contrasts
from orchestrator.judge.slo import allows
from orchestrator.study.grid import Place
from orchestrator.study.point import PointResult

LEAST_ROUNDS = 2


@dataclass(frozen=True)
class Finalist:
    rows: list[PointResult]  # one for each round
    score: float  # their mean goodput, for each GPU if all finalists have a count
    behind: Contrast | None  # the winner's gain over it

    @property
    def is_start(self) -> bool:
        return self.rows[0].point.is_start

    @property
    def holds(self) -> bool:
        return hold_together(self.rows)


@dataclass(frozen=True)
class Finals:
    winner: Finalist
    others: list[Finalist]  # the start is among them even if it narrowly missed the SLO
    per_gpu: bool

    @property
    def start(self) -> Finalist | None:
        return next((each for each in (self.winner, *self.others) if each.is_start), None)


def counts_gpus(rows: list[PointResult]) -> bool:
    return all(row.gpus for row in rows if row.goodput_per_s)


def score_of(row: PointResult, *, per_gpu: bool) -> float:
    return (row.goodput_per_s or 0) / ((row.gpus or 1) if per_gpu else 1)


def hold_together(rows: Collection[PointResult], planned: int = 0) -> bool:
    """Whether these runs meet the SLO as one, or still can if good ones follow, up to `planned`.

    A short run of a sound setting often has one miss more than its share.
    """
    if not all(row.may_hold for row in rows):
        return False
    runs = [row.summary.tenants for row in rows if row.summary]
    for name in runs[0] if not all(row.holds for row in rows) else ():
        own = [run[name] for run in runs]
        judged = sum(each.judged for each in own) * max(1, planned / len(own))
        misses = sum(each.judged * each.miss_share for each in own)
        if not allows(own[0].target, misses / max(1, judged)):
            return False
    return True


def final_rounds(rows: list[PointResult]) -> dict[Place, dict[int, PointResult]]:
    """Each finalist's, by their numbers. A second try at a round replaces the first."""
    found: dict[Place, dict[int, PointResult]] = {}
    for row in (row for row in rows if row.point.stage == "final"):
        found.setdefault(row.point.place, {})[row.point.repeat] = row
    return found


def finals_of(rows: list[PointResult]) -> Finals | None:
    """None unless some setting met the SLO over at least two rounds."""
    measured = [
        {number: row for number, row in rounds.items() if not row.is_in_doubt}
        for rounds in final_rounds(rows).values()
    ]
    holding = [own for own in measured if hold_together(own.values())]
    numbers = max((set(own) for own in holding), key=len, default=set[int]())
    for own in measured:
        is_start = all(row.point.is_start and row.is_near_slo for row in own.values())
        if is_start and len(numbers & own.keys()) >= LEAST_ROUNDS:
            numbers &= own.keys()
            holding = [own, *(each for each in holding if each is not own)]
    if len(numbers) < LEAST_ROUNDS:
        return None
    table = [[own[n] for n in sorted(numbers)] for own in holding if own.keys() >= numbers]
    per_gpu = counts_gpus([row for own in table for row in own])
    scores = [[score_of(row, per_gpu=per_gpu) for row in own] for own in table]
    means = list(map(fmean, scores))
    best = max(range(len(table)), key=lambda n: (hold_together(table[n]), means[n]))
    gains = contrasts(list(zip(*scores, strict=True)), best) if len(table) > 1 else []
    others = [Finalist(table[n], means[n], gain) for n, gain in enumerate(gains) if n != best]
    others.sort(key=lambda each: -each.score)
    return Finals(Finalist(table[best], means[best], None), others, per_gpu)
