"""Opt-in: the engines' own parsers, in the venvs that these variables name. They need no GPU."""

import os
from pathlib import Path

import pytest

from orchestrator.deployment.engines import layouts_of
from orchestrator.deployment.processes import filled
from orchestrator.scenario.flags import left_out
from orchestrator.scenario.read import build, read_settings
from orchestrator.scenario.schema import Serve
from orchestrator.study.grid import Grid
from tests.support.programs import ROOT
from workers.serving.survey import Asked, survey

VENVS = {"vllm": "TOKENSTORM_TEST_VLLM_PARSER", "sglang": "TOKENSTORM_TEST_SGLANG_PARSER"}
NAMES = dict.fromkeys(("port", "side_port", "head_port", "head_side_port"), "8000")
NAMES |= {"host": "127.0.0.1", "head": "127.0.0.1"}
SHAPES = {
    "vllm": [
        "serve={gpus: 16, nodes: 2, flags: {data-parallel-size: 16}}",
        "serve={prefill: {gpus: 4}, decode: {gpus: 16, nodes: 2}}",
        "serve.flags={enable-prefix-caching: false, enable-log-deltas: false, disable-log-stats: false,"
        " enable-flash-late-interaction: false, served_model_name: [a, b]}",
        "serve.flags.speculative-config={method: ngram, num_speculative_tokens: 3}",
    ],
    "sglang": [
        "serve={gpus: 16, nodes: 2, flags: {attn-dp-size: 16}}",
        "serve={prefill: {gpus: 4}, decode: {gpus: 8}}",
    ],
}


def commands_of(scenario):
    return [filled(rank, NAMES).arguments for each in layouts_of(scenario) for rank in each.ranks]


def commands_in_conf(engine):
    """At every point of each sweep."""
    found = {}
    for path in (ROOT / "conf").glob("*.yaml"):
        if (settings := read_settings(path)).get("serve", {}).get("engine") == engine:
            grid = Grid(settings)
            for scenario in (build(settings), *map(grid.scenario_at, grid.places())):
                found |= {tuple(command): None for command in commands_of(scenario)}
    return list(map(list, found))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", VENVS)
def test_every_command_line_in_conf_passes_the_engines_own_parser(engine):
    if not (venv := os.environ.get(VENVS[engine])):
        pytest.skip(f"opt-in: set {VENVS[engine]} (see docs/development.md)")
    commands = commands_in_conf(engine)
    assert len(commands) >= 300
    for shape in SHAPES[engine]:
        commands += commands_of(
            build(read_settings(None, [f"serve={{engine: {engine}, model: m}}", shape]))
        )
    wrong = [[*commands[0], "--no-such-flag"], [*commands[0], "--dtype", "fp7"]]
    env = os.environ | {"PATH": f"{Path(venv, 'bin')}:{os.defpath}"}
    found = survey(Asked(engine, commands + wrong, [engine]), env)
    assert found.errors is not None, found
    *errors, unknown, bad_value = found.errors
    assert [pair for pair in zip(commands, errors, strict=True) if pair[1]] == []
    assert "--no-such-flag" in unknown
    assert "fp7" in bad_value
    off = {flag.removeprefix("--no-"): False for flag in found.negations}
    assert (bool(off), left_out(Serve(engine, flags=off))) == (True, [])
