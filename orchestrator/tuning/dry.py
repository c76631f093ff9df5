"""What a tuning will do."""

from collections.abc import Iterator

from orchestrator.console import counted, duration, first_of, shown
from orchestrator.deployment.engines import GPU_ENGINES
from orchestrator.scenario.secrets import masked_setting
from orchestrator.tuning.plan import TuningPlan

_USUAL_START_S = 180


def tuning_lines(plan: TuningPlan) -> Iterator[str]:
    scenario, size = plan.scenario_at(plan.starts[0]), counted(plan.grid.size, "setting")
    load_s = plan.load_s(scenario)
    length = f" of {duration(load_s)}" if load_s else ""
    kind = "search" if plan.searches(scenario) else "run"
    yield f"Tuning: among {size}, for {duration(plan.budget_s)}, with a {kind}{length} at each one tried."
    for key, values in plan.grid.axes.items():
        yield f"  {key}: {first_of([shown(masked_setting(key, each)) for each in values], 12)}"
    yield "  It begins with the scenario as it is written, and ends by measuring the leaders again."
    if load_s and scenario.serve.engine in GPU_ENGINES:
        finals = plan.finals(load_s + _USUAL_START_S).points
        count = min(plan.grid.size, int(plan.budget_s / (load_s + _USUAL_START_S)) - finals)
        yield (
            f"  If a start takes {duration(_USUAL_START_S)}, there is time for about "
            f"{counted(max(0, count), 'setting')}, and more where poor ones end early."
        )
