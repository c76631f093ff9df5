"""`--dry-run`: the resolved scenario and the shape of its workload, with no load and no Ray."""

from collections.abc import Iterator

import numpy as np
import yaml

from orchestrator.cluster import engines
from orchestrator.console import counted, one_line
from orchestrator.run.rig import Rig
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import masked, masked_setting
from orchestrator.target.endpoints import resolve_target
from orchestrator.workload.plan import Plan
from workers.dialects.ask import text_of
from workers.orders import Turn

_SAMPLE = 500


def dry_run_text(scenario: Scenario) -> str:
    """Valid YAML: the workload's shape follows as comments."""
    with Rig(offline=True) as rig:
        shape = list(_shape(rig, scenario))
    comments = "".join(f"\n# {line}" for line in shape)
    return yaml.safe_dump(masked(scenario), sort_keys=False) + comments


def _shape(rig: Rig, scenario: Scenario) -> Iterator[str]:
    for endpoint in resolve_target(scenario, scenario.target.urls).endpoints:
        yield f"Target: {endpoint.label}"
    if scenario.serve.engine:
        command = masked_setting("command", engines.command(scenario.serve))
        yield f"Server: {one_line(' '.join(command), 2000)}"
    plan = Plan(scenario, rig.datasets(scenario))
    size = plan.size(1)
    planned = f"; {counted(sum(size.requests_by_client), 'request')} planned" if size else ""
    yield f"Load: {'closed' if plan.closed_loop else 'open'} loop, {plan.describe(size)}{planned}"

    sampled = min(_SAMPLE, sum(size.positions)) if size else _SAMPLE
    talks = [plan.conversation(number) for number in range(sampled)]
    for which, dataset in enumerate(plan.datasets):
        title = f"Dataset {dataset.name}" if dataset.name else "Dataset"
        rows = dataset.conversations.rows
        yield f"{title}: {dataset.kind}" + (f", {counted(rows, 'row')}" if rows else "")
        if not (turns := [turn for talk in talks if talk.dataset == which for turn in talk.turns]):
            continue
        inputs = [turn.input_tokens or rig.tokenizer(scenario).count(_text(turn)) for turn in turns]
        yield f"  input tokens:  {_spread(inputs)}"
        yield f"  output tokens: {_spread([t.output_tokens for t in turns if t.output_tokens])}"
        first = dataset.corpus.compose(turns[0].passages) if dataset.corpus else _text(turns[0])
        yield f"  first prompt:  {one_line(first, 70)}"
        yield from (one_line(note, 400) for note in dataset.notes)
    yield from plan.reuse_notes(size.positions) if size else ()
    yield from rig.tokenizer_warnings


def _text(turn: Turn) -> str:
    return turn.prompt or "\n".join(text_of(m.get("content")) for m in turn.messages or ())


def _spread(counts: list[int]) -> str:
    if not counts:
        return "as the model chooses"
    return (
        f"{min(counts):,} to {max(counts):,}, "
        f"mean {np.mean(counts):,.0f} (of the first {len(counts):,})"
    )
