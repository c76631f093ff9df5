"""Default searches in real time, of servers whose limit is known."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from heapq import heappop, heappush, heapreplace
from pathlib import Path
from random import Random

from scipy.optimize import brentq

from scripts.benchmarks.options import Options
from scripts.benchmarks.referee import behind_rate_limit, referee
from tests.support.cases.case import Case
from tests.support.cases.long_run import Traffic
from tests.support.cases.truth import with_truth
from tests.support.programs import TOKENSTORM, free_port, get, started, wait_for

_SLO = {"ttft_ms": 1000, "attainment": 0.99}
_MOST_S = 2400
_AGENTS = Case(
    seed=0,
    traffic="agents",
    bound="batch",
    extra="none",
    over="rate",
    dataset={
        "kind": "agent",
        "prefix_tokens": 2000,
        "input_tokens": 300,
        "output_tokens": 24,
        "agent": {"steps": 8, "tool_time": 3, "subagents": 0.5},
    },
    load={},
    flags={"replicas": 1, "routing": "session", "prefill_ms": 0.1, "max_batch": 8, "step_ms": 10},
    slo=_SLO,
)
_SLOTS, _FIRST_S, _GAP_S, _TOKENS, _TURNS, _THINK_S = 8, 0.35, 0.05, 4, 8, 10
_PER_S, _BURST = 10, 600


@contextmanager
def _agents(_: Path) -> Iterator[tuple[str, dict]]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in _AGENTS.flags.items()]
    with started([*TOKENSTORM, "simulate", f"--port={(port := free_port())}", *flags]):
        wait_for(lambda: get(f"http://127.0.0.1:{port}/v1/models"))
        yield f"http://127.0.0.1:{port}", {"dataset": _AGENTS.dataset}


@contextmanager
def _chats(folder: Path) -> Iterator[tuple[str, dict]]:
    dataset = {"turns": _TURNS, "input_tokens": 32, "output_tokens": _TOKENS}
    with referee(folder, 1000 * _FIRST_S, 1000 * _GAP_S, _SLOTS, most_s=_MOST_S) as server:
        yield server.url, {"dataset": dataset, "load": {"think_time": _THINK_S}}


@contextmanager
def _rate_limit(folder: Path) -> Iterator[tuple[str, dict]]:
    with (
        referee(folder, most_s=_MOST_S) as server,
        behind_rate_limit(folder, server.url, _PER_S, _BURST) as url,
    ):
        yield url, {"dataset": {"input_tokens": 32, "output_tokens": _TOKENS}}


def _chats_missed(rate: float, chats: int = 60_000) -> float:
    """The share of late first tokens in a long run of the referee's queue."""
    dice, at_s, due, free_s, late = Random(0), 0.0, [], [0.0] * _SLOTS, 0
    for _ in range(chats):
        heappush(due, (at_s := at_s + dice.expovariate(rate / _TURNS), 1))
    while due:
        due_s, turn = heappop(due)
        first_s = max(due_s, free_s[0]) + _FIRST_S
        heapreplace(free_s, end_s := first_s + (_TOKENS - 1) * _GAP_S)
        late += 1000 * (first_s - due_s) > _SLO["ttft_ms"]
        if turn < _TURNS:
            heappush(due, (end_s + _THINK_S, turn + 1))
    return late / (chats * _TURNS)


_SERVERS = {
    "agents": (_agents, lambda: with_truth(_AGENTS, Traffic(_AGENTS), 12).truth),
    "chats": (
        _chats,
        lambda: brentq(lambda rate: _chats_missed(rate) - 1 + _SLO["attainment"], 4, 16, xtol=0.02),
    ),
    "nginx": (_rate_limit, lambda: _PER_S / _SLO["attainment"]),
}


def _searched(name: str, truth: float, seed: int, limits: list[str]) -> str:
    folder = Path(tempfile.mkdtemp(prefix=f"search-{name}-"))
    with _SERVERS[name][0](folder) as (url, given), (folder / "log").open("w") as log:
        (folder / "scenario.yaml").write_text(json.dumps(given | {"slo": _SLO, "seed": seed}))
        keys = (
            f"target.url={url}",
            "tokenizer.mode=none",
            f"output.dir={folder / 'search'}",
            *limits,
        )
        command, began = [*TOKENSTORM, "search", folder / "scenario.yaml", *keys], time.monotonic()
        subprocess.run(command, stdout=log, stderr=log, timeout=_MOST_S, check=False)
    if not (folder / "search/capacity.json").exists():
        raise RuntimeError((folder / "log").read_text())
    found = json.loads((folder / "search/capacity.json").read_text())
    figures = (f"{key} {found[key]}" for key in ("estimate", "interval", "capacity", "exit_code"))
    minutes = (time.monotonic() - began) / 60
    return f"{name}: truth {truth:.4g}, {', '.join(figures)}, in {minutes:.0f} min; see {folder}"


def searches(options: Options) -> None:
    """Default searches of agents on `simulate`, chats on the referee, and nginx's rate limit."""
    names = options.only.split(",") if options.only else options.size([*_SERVERS], quick=["nginx"])
    limits = options.size([], quick=["search.budget=3", "load.duration=1"])
    truths = [_SERVERS[name][1]() for name in names]
    with ThreadPoolExecutor() as pool:  # the loads are light, so they can share the machine
        searched = partial(_searched, seed=options.first_seed, limits=limits)
        print(*pool.map(searched, names, truths), sep="\n")
