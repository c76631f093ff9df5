"""`--dry-run`: the resolved scenario and the shape of its workload, with no load and no Ray."""

import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import asdict

import yaml

from orchestrator.console import counted, one_line, printable
from orchestrator.deployment.engines import Launch, layouts_of
from orchestrator.deployment.processes import filled
from orchestrator.deployment.routers import Worker, router
from orchestrator.errors import InputError
from orchestrator.plan.plan import Plan
from orchestrator.plan.size import describe, size_of
from orchestrator.run.overview import overview
from orchestrator.run.prepare import checks_of, load_warnings
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from orchestrator.run.workload_fit import workload_problems
from orchestrator.scenario.endpoints import resolve_target
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import masked, masked_setting
from orchestrator.scenario.tenants import targets_of
from workers.model.target import MASK, Json

_MOST_REPLICAS = 64


def dry_run_text(
    scenario: Scenario, study: Iterable[str] = (), first: Scenario | None = None
) -> str:
    """The scenario as YAML, then comments.

    For a sweep or a search, `study` replaces the load's line. `first` is a search's first point.
    """
    first = first or scenario
    shape = _shape(first, Setup(first, Resources(), offline=True), one_load=not study)
    comments = "".join(f"\n# {line}" for line in [*shape, *study])
    settings = asdict(masked(scenario))
    if study:
        settings = _without(settings, asdict(Scenario()))
    return yaml.safe_dump(settings, sort_keys=False) + comments


def _without(given: Json, defaults: Json) -> Json:
    changed = {name: value for name, value in given.items() if value != defaults[name]}
    sections = [name for name in changed if defaults[name] and isinstance(defaults[name], dict)]
    return changed | {name: _without(given[name], defaults[name]) for name in sections}


def _shape(scenario: Scenario, setup: Setup, *, one_load: bool) -> Iterator[str]:
    targets = [
        resolve_target(scenario, keys.urls, keys=keys) for keys in targets_of(scenario).values()
    ]
    yield from dict.fromkeys(
        f"Target: {each.label}" for target in targets for each in target.endpoints
    )
    checks_of(scenario)
    yield from (
        f"Chain {name}: {', then '.join(chain.steps)}"
        for name, chain in scenario.dataset.chains.items()
    )
    yield from _commands(scenario) if scenario.serve.engine else ()
    if scenario.serve.engine and (problems := workload_problems(scenario, setup.datasets)):
        raise InputError(" ".join(problems))
    plan = Plan(scenario, setup.datasets)
    size = size_of(plan, 1)
    planned = f"; {counted(sum(size.requests_by_client), 'request')} planned" if size else ""
    if one_load:
        yield f"Load: {'closed' if plan.closed_loop else 'open'} loop, {describe(plan, size)}{planned}"

    for dataset in plan.datasets:
        title = f"Dataset {dataset.name}" if dataset.name else "Dataset"
        yield f"{title}: {dataset.kind}" + (
            f", {dataset.size_words}" if dataset.sessions.rows else ""
        )
        for label, text in overview(plan, dataset, lambda: setup.tokenizer):
            yield f"  {label + ':' * bool(label):17}{printable(text).replace(chr(10), ' ')[:2000]}"
        yield from (one_line(note, 400) for note in dataset.notes)
    yield from plan.notes
    yield from plan.reuse_notes(size.positions) if size and one_load else ()
    yield from setup.tokenizer.warnings if setup.tokenizer_if_loaded else ()
    yield from map(str, load_warnings(scenario, plan, size) if one_load else ())


def _commands(scenario: Scenario) -> Iterator[str]:
    """What each node would run. Addresses and ports are known only once it is placed."""

    def shown(launch: Launch) -> str:
        env = launch.defaults | launch.env | {"OPENAI_API_KEY": MASK}
        given = [f"{name}={env[name]}" for name in launch.defaults | launch.env]
        return one_line(
            " ".join([*given, *map(_quoted, masked_setting("command", launch.arguments))]), 2000
        )

    serve, with_gpus = scenario.serve, layouts_of(scenario, has_gpus=True)
    for number, layout in enumerate(layouts_of(scenario)[:_MOST_REPLICAS]):
        nodes = len(layout.ranks)
        about = [*filter(None, [layout.role]), counted(layout.gpus // nodes, "GPU")]
        if layout != with_gpus[number]:
            about[-1] = f"{counted(with_gpus[number].gpus, 'GPU')} if the cluster has any"
        about += ["added by an event"] * (number >= len(serve.roles))
        for rank, launch in enumerate(layout.ranks):
            names = {"rank": str(rank), "nodes": str(nodes), "role": layout.role or "both"}
            title = f"Server {number}" + (f", node {rank}" if nodes > 1 else "")
            yield f"{title} ({', '.join(about)}): {shown(filled(launch, names))}"
    if serve.routed:
        replicas = [
            Worker(role, f"http://{{server_{n}}}", f"{{side_port_{n}}}")
            for n, role in enumerate(serve.roles)
        ]
        yield f"Router: {shown(router(serve, replicas))}"


def _quoted(word: str) -> str:
    return shlex.quote(word) if re.search(r"""[\s"']""", word) else word
