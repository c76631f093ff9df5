"""Cuts a session's graph: to some of its steps, or to what is left of it part-way through."""

from collections.abc import Sequence

from workers.model.corpus import Passage
from workers.model.session import Part, Role, Step

_ANSWERS = 3  # a family of passages
_USUAL_ANSWER_TOKENS = 128


def only(steps: list[Step], kept: Sequence[int]) -> list[Step]:
    """The `kept` steps, with their links renumbered. Links to other steps are dropped."""
    places = {old: new for new, old in enumerate(kept)}
    for step in (found := [steps[place] for place in kept]):
        step.after = tuple(places[each] for each in step.after if each in places)
        step.continues = None if step.continues is None else places.get(step.continues)
    return found


def resumed(steps: list[Step], skipped: int, number: int, pause_share: float) -> list[Step]:
    """The steps after the first `skipped`, whose prompts and stand-in answers become history.

    The steps that are due next keep only `pause_share` of their pause.
    """
    opening = steps[0]
    common = (opening.shared or 0) * (opening.input_tokens or 0)
    for step in steps[skipped:]:
        while step.continues is not None and step.continues < skipped:
            before = steps[step.continues]
            answer = before.output_tokens or _USUAL_ANSWER_TOKENS
            step.parts = [
                *before.parts,
                *_answer(before, answer, number << 16 | step.continues),
                *step.parts,
            ]
            step.continues = before.continues
            if step.input_tokens and before.input_tokens:
                step.input_tokens += before.input_tokens + answer
        if all(each < skipped for each in step.after):  # the server has seen none of this session
            step.shared = min(1, common / step.input_tokens) if step.input_tokens else 0
            step.pause_s, step.from_start = step.pause_s * pause_share, False
    return only(steps, range(skipped, len(steps)))


def _answer(step: Step, tokens: int, serial: int) -> list[Part]:
    if step.generated:
        return [Role("assistant"), Passage(_ANSWERS, serial, tokens), Role("user")]
    return [step.answer or {"role": "assistant", "content": " ".join(["and"] * tokens)}]
