"""Over generated runs, a run, its page, a sweep, a search and the gate never disagree."""

import random
import shutil
from collections import defaultdict

import pytest

from orchestrator.reducer.reduce import reduce_run
from orchestrator.store.manifest import read_manifest
from orchestrator.store.sources import write_requests
from tests.judge.runs import SLO, made_up
from tests.support.agreement import check_agreement
from tests.support.folders import write_run
from tests.support.programs import FIXTURES

FAULTS = [
    {},
    *(
        {fate: share}
        for fate in ("refused", "failed", "empty", "filtered")
        for share in (0.05, 0.4)
    ),
    *({"slow": share} for share in (0.005, 0.11, 0.3)),
    *({fate: 1} for fate in ("failed", "empty")),
    {"hung": 0.2},
    {"slow": 0.06, "tenants": True},
    *({"canaries": share} for share in (0, 0.03, 1)),
    {"overloaded": True},
    {"overloaded": True, "staged": True},
    {"staged": True},
    {"late": 1, "lag_ms": 30},
    {"late": 0.01, "lag_ms": 200},
    {"late": 0.2, "lag_ms": 450},
    {"late": 1, "lag_ms": 2000},
    {"lost": True},
    *({"count": count} for count in (0, 3)),
    *({"ending": ending} for ending in ("clearly_failed", "out_of_time", "target_died")),
    *({"ending": ending} for ending in ("interrupted", "running", "aborted")),
]
SLOS = [[], [SLO], ["slo={ttft_ms: 500, tpot_ms: 30}"], ["slo={e2e_ms: 60000, attainment: 1}"]]


def generated(seed):
    """Each fault comes alone, and then beside others."""
    rng, faults = random.Random(seed), FAULTS[seed % len(FAULTS)]
    for more in rng.sample(FAULTS, rng.randint(1, 2)) if seed >= len(FAULTS) else ():
        faults = more | faults
    return {"count": 200, "seed": seed} | faults, rng.choice(SLOS) if seed >= len(FAULTS) else [SLO]


def check(seed, path):
    faults, slo = generated(seed)
    records, manifest = made_up(**faults)
    folder = write_run(path, records, *slo, **manifest)
    reduce_run(folder)
    write_requests(folder, read_manifest(folder))
    try:
        return check_agreement(folder)
    except AssertionError as error:
        raise AssertionError(f"seed {seed}: {faults}, {slo}") from error


@pytest.mark.slow
def test_no_two_readers_disagree_about_a_generated_run(tmp_path):
    seen = defaultdict(set)
    for seed in range(2 * len(FAULTS)):
        verdict = check(seed, tmp_path / str(seed))
        for name in ("exit_code", "usable", "answers", "server", "load", "ending"):
            seen[name].add(getattr(verdict, name))
    counts = {"exit_code": 5, "usable": 3, "answers": 4, "server": 4, "load": 3, "ending": 7}
    assert {name: len(codes) for name, codes in seen.items()} == counts  # every code was met


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 400, 100))
def test_nor_about_many_more(first, tmp_path):
    loads = {check(seed, tmp_path / str(seed)).load for seed in range(first, first + 100)}
    assert loads == {"met", "missed", "unknown"}


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_nor_about_a_run_of_an_earlier_format(name, tmp_path):
    verdict = check_agreement(shutil.copytree(FIXTURES / name, tmp_path / name))
    assert (verdict.exit_code, verdict.load, verdict.slo.reason) == (0, "met", "too_short")
