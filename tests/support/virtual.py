"""Runs in virtual time, against the simulator's engine."""

import json

from orchestrator.reducer.reduce import reduce_run
from orchestrator.results import of_run
from orchestrator.runners import virtual_runner
from orchestrator.scenario.read import build, read_settings
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import read_manifest
from orchestrator.store.sources import write_requests
from orchestrator.virtual.world import VirtualWorld


def engine(**flags):
    """`serve.args`, from the simulator's flags."""
    pairs = ((f"--{name.replace('_', '-')}", str(value)) for name, value in flags.items())
    return f"serve.args={json.dumps([word for pair in pairs for word in pair])}"


def even(step_ms, **flags):
    """An engine whose every step takes the same time, and which lets a request in at the next."""
    return engine(step_ms=step_ms, decode_ms=0, prefill_ms=0, late_steps=0, **flags)


def settings(*overrides):
    given = {"serve": {"engine": "simulator"}, "tokenizer": {"mode": "none"}}
    own = "dataset.path", "dataset.mix", "dataset.source", "dataset="
    if not any(word.startswith(own) for word in overrides):
        given["dataset"] = {"input_tokens": 16, "output_tokens": 4}
    return read_settings(given, overrides)


def without_page(folder):
    summary = reduce_run(folder)[1]
    write_requests(folder, read_manifest(folder))
    return summary


def run_in(world, path, *overrides, stop_rule=None):
    folder = Folder.at(str(path))
    return of_run(world.run(build(settings(*overrides)), folder, without_page, stop_rule), folder)


def runner(world=None):
    return virtual_runner(world or VirtualWorld(), without_page)
