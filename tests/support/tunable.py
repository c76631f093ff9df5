"""Generated engines with four flags to tune, and what each setting truly gives.

A larger batch slows every token, and a larger step budget stalls the streams. Both take memory from
the KV cache, and a setting that does not fit fails to start. The block size stands for a choice of
kernels: each value has speeds of its own, in no order. No two starts are equally fast, and the
machine's speed drifts by the hour.
"""

import math
import tempfile
from contextlib import closing, contextmanager, redirect_stderr
from dataclasses import replace
from functools import cached_property, wraps
from io import StringIO
from itertools import product
from random import Random
from unittest import mock

from msgspec.structs import asdict

from orchestrator.errors import TargetError
from orchestrator.reducer.reduce import reduce_run
from orchestrator.runners import virtual_runner
from orchestrator.store.folder import Folder
from orchestrator.study.finals import finals_of
from orchestrator.study.points import margins, read_points
from orchestrator.study.series import read_series
from orchestrator.study.sweep import sweep
from orchestrator.tuning import choosing
from orchestrator.tuning.tune import tune
from orchestrator.virtual.world import VirtualWorld
from tests.support.cases.case import Case
from tests.support.cases.long_run import Traffic, long_run
from tests.support.virtual import settings
from workers.engine.service import Service
from workers.engine.settings import Settings

_START_S, _START_NOISE, _DRIFT = 60, 0.02, 0.02
_COSTS = ("step_ms", "decode_ms", "context_ns", "prefill_ms")


def _kept(method):
    @wraps(method)
    def kept(self, setting):
        if (key := (method.__name__, setting)) not in self._known:
            self._known[key] = method(self, setting)
        return self._known[key]

    return kept


class Tunable:
    """`over` is rate, for a capacity search at each setting, or concurrency, for one closed loop."""

    def __init__(self, seed, over):
        self.over, dice = over, Random(seed)

        def between(low, high):
            return math.exp(dice.uniform(math.log(low), math.log(high)))

        prompt, output, batch = round(between(150, 1500)), round(between(30, 120)), between(12, 40)
        step_ms = between(8, 20)
        self._costs = {
            "step_ms": step_ms,
            "decode_ms": step_ms / batch * between(0.3, 1),
            "context_ns": 1e6 * step_ms / batch / prompt * between(0.1, 0.5),
            "prefill_ms": step_ms * output / batch / prompt * between(0.5, 2),
        }
        self._memory = round(batch * (prompt + output) * between(1.2, 3))
        self._budget_share, self._batch_share = between(0.05, 0.3), between(0.05, 0.3)
        self.grid = {
            "max-batch": [round(batch * 2**power) for power in (-1.6, -0.8, 0, 0.8, 1.6)],
            "batch-tokens": [round(prompt * 2**power) + 32 for power in (-3, -1.5, 0, 1.5)],
            "kv-tokens": [round(self._memory * share) for share in (0.3, 0.5, 0.7, 0.9)],
            "block-tokens": [8, 16, 32, 64],
        }
        self._kernels = {
            block: (between(0.8, 1.25), between(0.8, 1.25)) for block in self.grid["block-tokens"]
        }
        self.dataset = {
            "input_tokens": {"min": prompt // 2, "max": prompt * 3 // 2},
            "output_tokens": {"min": output // 2, "max": output * 3 // 2},
        }
        tpot_ms = step_ms * between(2.5, 5)
        self.slo = {"ttft_ms": round(tpot_ms * output * between(0.3, 1.5)), "attainment": 0.9}
        self.slo["tpot_ms"] = round(tpot_ms, 1)
        self.streams, self.rate = round(1.5 * batch), 1000 * batch / output / step_ms / 4
        self.start = tuple(dice.choice(values[1:3]) for values in self.grid.values())
        self.size, self._known = math.prod(map(len, self.grid.values())), {}

    def settings(self, *overrides):
        """With the flags of `start`."""
        flags = dict(zip(self.grid, self.start, strict=True))
        load = {"concurrency": self.streams} if self.over == "concurrency" else {}
        given = {"dataset": self.dataset, "slo": self.slo, "load": load, "serve.flags": flags}
        return settings(*(f"{key}={value}" for key, value in given.items()), *overrides)

    def starter(self, clock_of, seed):
        """A `new_service` for a virtual world."""
        dice = Random(seed)
        phase = dice.uniform(0, math.tau)

        def new_service(given):
            (clock := clock_of()).sleep_until(clock.now_ns() + _START_S * 10**9)
            setting = tuple(getattr(given, flag.replace("-", "_")) for flag in self.grid)
            if (flags := self._flags(setting)) is None:
                raise TargetError("server 0 exited with status 1: out of memory.")
            drift = _DRIFT * math.sin(phase + clock.now_ns() / 3600e9)
            slowness = math.exp(dice.gauss(drift, _START_NOISE))
            flags |= {name: flags[name] * slowness for name in _COSTS}
            return Service(Settings(**asdict(given) | flags))

        return new_service

    @cached_property
    def leaders(self):
        """The settings within 5% of the best, which comes first."""
        every = list(product(*self.grid.values()))
        Random(0).shuffle(every)
        best, near = 0, []
        for setting in every:
            if not best or self._may_reach(setting, 0.88 * best):
                near.append((rough := self._rough(setting), setting))
                best = max(best, rough)
        near = [setting for rough, setting in near if rough > 0.9 * best]
        near.sort(key=self.truth, reverse=True)
        return [each for each in near if self.truth(each) >= 0.95 * self.truth(near[0]) > 0]

    def _flags(self, setting):
        flags = dict(zip((name.replace("-", "_") for name in self.grid), setting, strict=True))
        taken = self._batch_share * setting[0] / self.grid["max-batch"][-1]
        taken += self._budget_share * setting[1] / self.grid["batch-tokens"][-1]
        if flags["kv_tokens"] > self._memory * (1 - taken):
            return None
        decoding, reading = self._kernels[flags["block_tokens"]]
        costs = {name: cost * decoding for name, cost in self._costs.items()}
        costs["prefill_ms"] = self._costs["prefill_ms"] * reading
        return flags | costs | {"cache_tokens": 0, "replicas": 1}

    def _case(self, flags):
        about = {"seed": 0, "traffic": "single", "bound": "", "extra": "", "over": self.over}
        return Case(
            **about,
            dataset=self.dataset,
            load={},
            slo=self.slo,
            flags=flags | {"routing": "round_robin"},
        )

    @cached_property
    def _traffic(self):
        return Traffic(self._case({"replicas": 1}), 20_000)

    def _goodput(self, flags, load, requests, leniency=1):
        """0 if the SLO is missed."""
        run = long_run(self._case(flags), self._traffic, load, requests, seed=0, warm_s=15)
        if run.missed > leniency * (1 - self.slo["attainment"]):
            return 0
        return load if self.over == "rate" else run.requests_per_s * (1 - run.missed)

    def _may_reach(self, setting, goodput):
        if (flags := self._flags(setting)) is None:
            return False
        load = goodput if self.over == "rate" else self.streams
        return self._goodput(flags, load, 400, 2) >= goodput

    @_kept
    def _rough(self, setting):
        if (flags := self._flags(setting)) is None:
            return 0
        if self.over == "concurrency":
            return self._goodput(flags, self.streams, 1000, 1.5)
        return self._capacity(flags, self.rate / 16, self.rate * 6, 1000, 0.03)

    def goodput(self, setting):
        """Whether or not it meets the SLO."""
        if self.over == "rate":
            return self.truth(setting)
        return self._goodput(self._flags(setting), self.streams, 10_000, math.inf)

    @_kept
    def truth(self, setting):
        """From long runs on the engine alone. Every setting meets the same requests."""
        if not (rough := self._rough(setting)):
            return 0
        if self.over == "concurrency":
            return self._goodput(self._flags(setting), self.streams, 10_000)
        return self._capacity(self._flags(setting), rough / 1.2, rough * 1.1, 8000, 0.01)

    def _capacity(self, flags, low, high, requests, precision):
        while high > low * (1 + precision):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self._goodput(flags, middle, requests) else (low, middle)
        return math.sqrt(low * high)


@contextmanager
def bench(engine, seed):
    """A runner that writes no pages, and a folder."""
    world = VirtualWorld(engine.starter(lambda: world.clock, seed))
    with closing(world), tempfile.TemporaryDirectory() as scratch, redirect_stderr(StringIO()):
        runner = virtual_runner(world, lambda folder: reduce_run(folder)[1])
        yield replace(runner, publish=lambda _: None), Folder.at(scratch)


def tuned(engine, seed, most_settings=25):
    """The winner, its gain over the start, and how many settings and points that took.

    A run has about 500 requests, and a search time for about 1,000.
    """
    key, requests = ("search.budget", 1000) if engine.over == "rate" else ("load.duration", 500)
    seconds = round(requests / engine.goodput(engine.leaders[0]))
    keys = f"{key}={seconds}", f"sweep.grid.serve.flags={engine.grid}", f"seed={seed}"
    keys += "sweep.repeats=3", f"sweep.budget={2 * (most_settings + 12) * (seconds + _START_S)}"
    with bench(engine, seed) as (runner, folder):
        with mock.patch.object(choosing, "MOST_SETTINGS", most_settings):
            tune(runner, engine.settings(*keys), folder)
        finals = finals_of(rows := read_points(folder, read_series(folder), None))
    winner = finals and tuple(finals.winner.rows[0].point.settings.values())
    gain = finals and finals.start and finals.start.behind
    return winner, gain, len({row.point.place for row in rows}), len(rows)


def twins_told_apart(engine, seed, variants, repeats):
    """They differ only in a variable, so that each has servers of its own. None if none were compared."""
    alike = {f"v{number}": {"serve.env.NAME": number} for number in range(variants)}
    keys = f"sweep={ {'variants': alike, 'repeats': repeats} }", f"seed={seed}", "slo=null"
    with bench(engine, seed) as (runner, folder):
        lowest = f"serve.flags.kv-tokens={engine.grid['kv-tokens'][0]}"  # which always starts
        sweep(runner, engine.settings(*keys, lowest, "load.duration=15"), folder)
        gains = margins(read_points(folder, read_series(folder), None))
    return any(gain.is_clear for _, gain in gains) if gains else None
