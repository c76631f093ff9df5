"""What the checks of a run's answers show: how many were bad, and whether load makes them so."""

from collections.abc import Iterator
from typing import Literal

from scipy import special

from orchestrator.console import counted, first_of, number, one_line, percent
from orchestrator.findings import Finding
from orchestrator.store.summary import Answers, AnswersAtLoad, AnswersByLoad
from workers.model.said import RAISED

CHANCE = 0.001  # of saying that the share rises when it does not
_LEAST_RANGE, _FEWEST_BAD = 1.5, 20  # of the load, and of bad answers, to say that it does not
_MOST_RISE = 1.3  # of their share, to say the same
_NOTABLE = 0.01  # of the answers: as many as an SLO allows by default
_FIGURES = ("answers",)

Trend = Literal["rises", "level", "unknown"]
TRENDS: dict[Trend, str] = {"rises": "rises with load", "level": "shows no rise with load"}


def is_check_broken(answers: Answers) -> bool:
    """The user's function gave no verdict on any answer, which says nothing of the server."""
    given = (answers.checked or 0) - (answers.malformed or 0) - (answers.cut_off or 0)
    return 0 < given == _raised(answers)


def is_mostly_unseen(answers: Answers) -> bool:
    return answers.cut_at_length + answers.no_schema > (answers.checked or 0) / 2


def bad_by_kind(answers: Answers) -> dict[str, int | None]:
    """How many of the checked answers were bad, by the words for each kind."""
    cut_off = (answers.cut_off or 0) - answers.cut_at_length
    return {
        "malformed": answers.malformed,
        "wrong": answers.wrong,
        "cut off at the request's or the server's limit": cut_off,
    }


def trend_of(low: AnswersAtLoad, high: AnswersAtLoad, tests: int = 1) -> Trend:
    """How the share of bad answers goes with the load. `tests` is how many are asked at once."""
    if not (low.checked and high.checked):
        return "unknown"
    share_of_high = high.checked / (low.checked + high.checked)
    if high.bad and special.bdtrc(high.bad - 1, low.bad + high.bad, share_of_high) < CHANCE / tests:
        return "rises"
    varied = high.streams >= _LEAST_RANGE * low.streams
    alike = high.bad * low.checked <= _MOST_RISE * low.bad * high.checked
    return "level" if varied and alike and low.bad + high.bad >= _FEWEST_BAD else "unknown"


def shares_text(low: AnswersAtLoad, high: AnswersAtLoad) -> str:
    return " open requests, and ".join(
        f"{percent(round(side.bad / side.checked, 3))} at about {number(side.streams)}"
        for side in (low, high)
    )


def check_findings(answers: Answers) -> Iterator[Finding]:
    if not (checked := answers.checked):
        return
    reasons = [f"{one_line(reason, 160)} ({count:,})" for reason, count in answers.reasons.items()]
    if is_check_broken(answers):
        message = f"dataset.check gave no verdict on any answer: {first_of(reasons, 2, '; ')}."
        remedy = "It must return True or False. If bad answers cause the error, catch it."
        yield Finding("check_broken", message, remedy, "invalid", _FIGURES)
    elif answers.seen_bad:
        yield _bad_answers(answers, checked, reasons)
    if answers.unchecked:
        yield Finding(
            "answers_sampled",
            f"Checking could not keep up, so it took a sample of {checked:,} of "
            f"{counted(checked + answers.unchecked, 'answer')}. The other {answers.unchecked:,} are "
            "unchecked: attainment and goodput take them to go as the sample did, with its error.",
            "A quicker dataset.check, or more client nodes, would check more.",
            figures=(*_FIGURES, "slo"),
        )
    if answers.cut_at_length > _NOTABLE * checked:
        yield Finding(
            "answers_cut_off",
            f"{answers.cut_at_length:,} of {counted(checked, 'answer')} were cut off at a length that "
            "we set. That is no miss, but it is not known whether they would have been right.",
            "Raise dataset.output_tokens, which also replaces the lengths that a file records.",
            figures=_FIGURES,
        )
    if answers.no_schema:
        own = [each for each in reasons if each.startswith(("the schema", "the validator"))]
        yield Finding(
            "schema_unusable",
            f"{counted(answers.no_schema, 'answer')} parsed, but could not be held against a schema: "
            f"{first_of(own, 2, '; ')}.",
            "Use valid JSON Schema with only local references, or set dataset.validate=false.",
            figures=(*_FIGURES, "slo"),
        )


def _raised(answers: Answers) -> int:
    return sum(count for reason, count in answers.reasons.items() if reason.startswith(RAISED))


def _bad_answers(answers: Answers, checked: int, reasons: list[str]) -> Finding:
    kinds = bad_by_kind(answers)
    listed = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
    share = answers.bad / (checked + (answers.unchecked or 0))
    message = f"BAD ANSWERS: {percent(round(share, 4))}; of {checked:,} checked, {listed}."
    if reasons:
        message += f" Why: {first_of(reasons, 3, '; ')}."
    message = " ".join([message, *_trend_words(answers.by_load)])
    remedy = None if answers.examples else "To see examples, run it with output.text=true."
    return Finding("answers_bad", message, remedy, figures=(*_FIGURES, "slo"))


def _trend_words(by_load: list[AnswersByLoad]) -> list[str]:
    told = []
    for each in by_load:
        if (trend := trend_of(each.low, each.high, len(by_load))) != "unknown":
            whose = f"For {each.tenant}, the" if each.tenant else "The"
            told.append(f"{whose} share {TRENDS[trend]}: {shares_text(each.low, each.high)}.")
    unknown = "This run cannot tell whether the share rises with load; load.stages or a sweep can."
    return told or [unknown] * bool(by_load)
