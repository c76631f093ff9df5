"""Holds a prediction against a measurement. That judges the twin, and never the server."""

from orchestrator.console import first_of
from orchestrator.errors import Exit
from orchestrator.gate.comparison import Comparison, Miss
from orchestrator.gate.levels import Rules
from orchestrator.gate.likeness import setup_changes
from orchestrator.gate.outcomes import Outcome, read_outcome
from orchestrator.study.capacity import read_capacity


def confirmed(base: Outcome, new: Outcome, rules: Rules) -> Comparison:
    """One of the two is predicted. For a search and a run, that is the run that the search named."""
    result = Comparison([base], new, rules, of_prediction=True)
    predicted, measured = (base, new) if base.predicted else (new, base)
    found = read_capacity(predicted.folder) if measured.kind == "run" else None
    if found and found.confirm_dir:
        predicted = read_outcome(predicted.folder / found.confirm_dir)
    if predicted.kind != measured.kind or not predicted.points.keys() & measured.points.keys():
        told = f"The prediction is a {predicted.kind}, and the measurement a {measured.kind} of other points."
        result.problems.append((Exit.INVALID, told))
        return result
    for point, (own, *_) in predicted.points.items():
        if not (real := next(iter(measured.points.get(point, ())), None)):
            continue
        where = f"At {point}: " * bool(point)
        if problem := own.problem or real.problem:
            side = "prediction" if own.problem else "measurement"
            result.problems.append((Exit.INVALID, f"{where}The {side} cannot be used: {problem}"))
        # A twin is asked in one API, whichever its server was calibrated in.
        elif other := [t for t in setup_changes(own, real)[0] if not t.startswith("target.api")]:
            result.problems.append(
                (Exit.INVALID, f"{where}The workloads differ: {first_of(other, 4, '; ')}.")
            )
        else:
            result.misses += [
                Miss(
                    point,
                    name,
                    measure.title,
                    measure.value,
                    own.intervals[name],
                    real.measures[name].value,
                    measure.chief,
                )
                for name, measure in own.measures.items()
                if name in own.intervals
                and name in real.measures
                and not real.measures[name].in_doubt
            ]
    if not result.problems and not any(miss.chief for miss in result.misses):
        result.problems.append(
            (Exit.INVALID, "The two have no chief figure in common that is sure.")
        )
    return result
