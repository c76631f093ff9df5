"""Runs with known causes: a healthy deployment is drawn from a seed, and then a fault is put in it.

A fault counts as planted only if the run then misses its SLO, and the same run without the fault has
under a third as many misses. Seeds for which that fails are passed over.
"""

import io
from contextlib import redirect_stderr
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tests.support.cases.case import Case
from tests.support.cases.deployment import Deployment, records_of
from tests.support.cases.draw import TRAFFIC, Dice, dataset_of, engines_for
from tests.support.cases.long_run import Traffic
from tests.support.folders import START_NS, judged

_SLACK = {"ttft_ms": (1.5, 5), "tpot_ms": (1.2, 2), "e2e_ms": (1.2, 2), "max_itl_ms": (1.3, 3)}
_LEAST_MISSED, _FEWEST_MISSES, _POOL = 0.05, 10, 2500


class Planted(NamedTuple):
    codes: tuple
    case: Case
    deployment: Deployment
    records: list

    def summary(self, *, slo=True):
        it = self.deployment
        keys = [f"slo.{name}={value}" for name, value in self.case.slo.items() if slo]
        keys += [f"load.concurrency={it.streams}" if it.streams else f"load.rate={it.rate}"]
        given = {"closed_loop": bool(it.streams), "stop_ns": START_NS + round(it.duration_s * 1e9)}
        return judged(self.records, *keys, "load.start=cold", **given)

    @property
    def blurs(self):
        it = self.deployment
        present = {
            "replicas behind one address": it.flags["replicas"] > 1 and not it.labelled,
            "several tokens a chunk": it.chunk_steps * it.step_tokens > 1,
            "network jitter": it.jitter_ms > 0,
            "closed loop": it.streams > 0,
        }
        return [name for name, there in present.items() if there]


class _Healthy(NamedTuple):
    """What a fault is sized by. `streams` and `context` are the means of one replica."""

    traffic: Traffic
    rate: float
    streams: float
    context: float
    slo: dict


def _flags(it, **flags):
    return replace(it, flags=it.flags | flags)


def _batch_full(dice, it, was):
    return _flags(it, max_batch=max(1, round(was.streams * dice.uniform(0.6, 1.3))))


def _kv_full(dice, it, was):
    least = was.traffic.longest + it.long_tokens + 128
    return _flags(it, kv_tokens=round(max(least, was.context * dice.uniform(0.6, 1.3))))


def _prefill_backlog(dice, it, was):
    if dice.random() < 0.3:  # the token budget is too small
        tokens = was.rate / it.flags["replicas"] * was.traffic.fresh * it.flags["step_ms"] / 1000
        budget = round(tokens * dice.uniform(0.8, 1.3) + 2 * was.streams + 4)
        return _flags(it, batch_tokens=budget, max_batch=budget - 1, scheduling="mixed")
    busy = was.rate / it.flags["replicas"] * was.traffic.fresh * it.flags["prefill_ms"] / 1000
    prefill_ms = it.flags["prefill_ms"] * dice.uniform(0.85, 1.3) / busy
    return _flags(it, prefill_ms=prefill_ms)


def _prefill_interference(dice, it, was):
    return _flags(it, batch_tokens=16384, scheduling=dice.choice(["mixed", "prefill_first"]))


def _long_prompts(dice, it, was):
    tokens = was.slo["ttft_ms"] * dice.uniform(1.1, 2.5) / it.flags["prefill_ms"]
    return replace(it, long_share=dice.uniform(0.06, 0.2), long_tokens=round(min(tokens, 60_000)))


def _slow_decode(dice, it, was):
    factor, names = dice.scale(1.6, 3), ("step_ms", "decode_ms", "context_ns")
    return _flags(it, **{name: factor * it.flags[name] for name in names})


def _cache_misses(dice, it, was):
    if it.flags["replicas"] > 1 and dice.random() < 0.5:
        return _flags(it, routing="round_robin")
    return _flags(it, cache_tokens=dice.choice([0, round(was.context)]))


def _slow_backend(dice, it, was):
    return replace(it, slow_factor=dice.scale(1.8, 5))


def _stalls(dice, it, was):
    it = replace(it, stalls_together=dice.random() < 0.5)
    return _flags(it, stall_ms=dice.scale(500, 8000), stall_every_s=dice.scale(10, 60))


def _cold_start(dice, it, was):
    return _flags(it, cold_s=dice.scale(5, 40), cold_factor=dice.randint(2, 8))


def _frontend(dice, it, was):
    if "max_itl_ms" in was.slo:
        return replace(it, flush_ms=was.slo["max_itl_ms"] * dice.uniform(1.2, 3))
    return replace(it, frontend_ms=1000 / was.rate * dice.uniform(0.85, 1.3))


def _rate_limit(dice, it, was):
    if dice.random() < 0.2:
        return replace(it, paced_per_s=was.rate * dice.uniform(0.6, 0.9))
    unit, each = dice.choice([("requests", 1), ("tokens", was.traffic.prompt + was.traffic.output)])
    quota = {f"quota_{unit}": was.rate * each * dice.uniform(0.5, 0.9)}
    return _flags(it, quota_burst_s=dice.scale(1, 20), **quota)


def _errors(dice, it, was):
    return replace(it, failing=dice.scale(0.05, 0.3))


def _clients(dice, it, was):
    return replace(it, client_pause_s=dice.scale(2, 10))


# How each is planted, and the limits that it can break.
FAULTS = {
    "batch_full": (_batch_full, ["ttft_ms", "ttft_ms", "e2e_ms"]),
    "kv_full": (_kv_full, ["ttft_ms", "ttft_ms", "e2e_ms", "max_itl_ms"]),
    "prefill_backlog": (_prefill_backlog, ["ttft_ms"]),
    "prefill_interference": (_prefill_interference, ["max_itl_ms"]),
    "long_prompts": (_long_prompts, ["ttft_ms"]),
    "slow_decode": (_slow_decode, ["tpot_ms", "e2e_ms"]),
    "cache_misses": (_cache_misses, ["ttft_ms", "ttft_ms", "tpot_ms", "e2e_ms"]),
    "slow_backend": (_slow_backend, list(_SLACK)),
    "stalls": (_stalls, list(_SLACK)),
    "cold_start": (_cold_start, list(_SLACK)),
    "frontend": (_frontend, ["ttft_ms", "ttft_ms", "max_itl_ms"]),
    "rate_limit": (_rate_limit, list(_SLACK)),
    "errors": (_errors, list(_SLACK)),
    "clients": (_clients, ["ttft_ms", "e2e_ms"]),
}


def planted(kind, seed):
    """`kind` is a code, "healthy" or "two". Of two, each alone gives a third of the other's misses."""
    for attempt in range(1000):
        codes = () if kind == "healthy" else (kind,)
        if kind == "two":  # some pairs hardly go together
            codes = tuple(Dice(f"two {seed} {attempt // 8}").sample(list(FAULTS), 2))
        with redirect_stderr(io.StringIO()):
            if found := _tried(codes, f"{codes} {seed} {attempt}"):
                return found
    raise ValueError(f"{kind} cannot be planted")


def _tried(codes, name):
    dice = Dice(name)
    case, traffic, healthy = _deployment(dice, codes)
    names = {dice.choice(FAULTS[code][1]) for code in codes} or {dice.choice(list(_SLACK))}
    names |= {"ttft_ms"} if dice.random() < 0.3 else set()
    # Its SLO and its closed loop come from another sample of the same traffic.
    sample = records_of(case, traffic, replace(healthy, seed=healthy.seed + 1))
    open_s = np.array([(r.end_ns - r.sent_ns) / 1e9 for r in sample])
    rate, streams = len(sample) / healthy.duration_s, open_s.sum() / healthy.duration_s
    if dice.random() < 0.35 and "clients" not in codes:  # a closed loop has no late sends
        resting_s = traffic.pause_s + case.load.get("think_time", 0) / traffic.mean_steps
        healthy = replace(healthy, streams=max(2, round(streams + rate * resting_s)))
        sample = records_of(case, traffic, replace(healthy, seed=healthy.seed + 1))
    if any(record.status != "ok" for record in sample):
        return None
    attainment, taken_ms = dice.choice([0.9, 0.95, 0.99]), _taken_ms(sample)
    slo = {
        name: float(f"{dice.scale(*_SLACK[name]) * np.nanquantile(taken_ms[name], 0.99):.2g}")
        for name in sorted(names)
    }
    streams /= healthy.flags["replicas"]
    was = _Healthy(traffic, rate, streams, streams * traffic.context, slo)

    def with_faults(which):
        it = healthy
        for code in sorted(which, key=lambda code: code == "kv_full"):  # which must fit any prompt
            it = FAULTS[code][0](Dice(f"{name} {code}"), it, was)
        return it

    if "prefill_backlog" in codes:  # so that no prompt is too long for the limit by itself
        longest = np.quantile([r.input_tokens - (r.ideal_cached_tokens or 0) for r in sample], 0.99)
        flags = with_faults(["prefill_backlog"]).flags
        alone_ms = longest * (flags["prefill_ms"] + 2 * flags["step_ms"] / flags["batch_tokens"])
        slo["ttft_ms"] = round(max(slo["ttft_ms"], alone_ms * dice.uniform(1.5, 3)))
    runs = {
        which: records_of(case, traffic, with_faults(which))
        for which in {(), codes, *((code,) for code in codes)}
    }
    missed = {which: _missed(records, slo) for which, records in runs.items()}
    alone = [missed[code,] for code in codes]
    least = max(_LEAST_MISSED, 1.5 * (1 - attainment), 3 * missed[()], max(alone, default=0) / 3)
    least = max(least, _FEWEST_MISSES / len(runs[codes]))
    if missed[()] > 1 - attainment or (codes and min(*alone, missed[codes]) < least):
        return None
    # One fault can cure another, as a rate limit does a queue.
    if len(codes) == 2 and missed[codes] / 1.1 < max(alone) < 0.8:
        return None
    # If free prefill would end the misses too, that is as true a cause.
    if codes == ("slow_decode",):
        free = records_of(case, traffic, _flags(with_faults(codes), prefill_ms=0))
        if _missed(free, slo) < missed[codes] / 2:
            return None
    case = replace(case, slo=slo | {"attainment": attainment})
    return Planted(codes, case, with_faults(codes), runs[codes])


def _deployment(dice, codes):
    kind = dice.choice(["chats", "agents", "mix"] if "cache_misses" in codes else TRAFFIC)
    load = {"think_time": round(dice.scale(2, 8), 1)} if kind in ("chats", "mix") else {}
    if kind == "bursts":
        load = {"burstiness": round(dice.scale(0.15, 0.5), 2), "arrivals": "gamma"}
    about = {"seed": 0, "traffic": kind, "bound": "nothing", "extra": "none", "over": "rate"}
    flags = {"replicas": 1, "routing": "round_robin"}
    dataset = dataset_of(dice, kind)
    for name in dice.choice([[]] * 6 + [["input_tokens"], ["input_tokens", "output_tokens"]]):
        dataset |= {name: dataset[name]["mean"]} if name in dataset else {}
    case = Case(**about, dataset=dataset, load=load, flags=flags)
    traffic, rate = Traffic(case, _POOL), dice.scale(3, 12)
    flags = engines_for(dice, case, traffic, rate)
    while "slow_backend" in codes and flags["replicas"] == 1:
        flags = engines_for(dice, case, traffic, rate)
    flags["max_batch"] = dice.choice([256, 1024])
    flags["batch_tokens"] = max(flags["batch_tokens"], flags["max_batch"] + 128)
    if "prefill_interference" in codes:
        flags |= {"scheduling": "mixed", "max_batch": 128, "batch_tokens": 256}
    rate *= dice.uniform(0.2, 0.5) if "long_prompts" in codes else dice.uniform(0.5, 1)
    chunking = dice.choice([{}] * 6 + [{"chunk_steps": dice.randint(2, 6)}, {"step_tokens": 3}])
    deployment = Deployment(
        flags=flags,
        seed=dice.randrange(2**32),
        duration_s=round(dice.scale(20, 150)),
        rate=round(rate, 2),
        labelled=dice.random() < 0.25,
        tells_hits=dice.random() < 0.7,
        early_headers=dice.random() < 0.7,
        network_ms=dice.scale(0.1, 30),
        jitter_ms=dice.scale(0.1, 3) if dice.random() < 0.35 else 0,
        **chunking,
    )
    return case, traffic, deployment


def _taken_ms(records):
    def of(record):
        if record.status != "ok":
            return [np.inf] * 4
        offsets_ns, late_ns = np.array(record.chunk_offset_ns), record.sent_ns - record.due_ns
        tpot_ns = np.ptp(offsets_ns) / max(1, record.output_tokens - 1)
        longest_ns = np.diff(offsets_ns).max(initial=0)
        return offsets_ns[0] + late_ns, tpot_ns, offsets_ns[-1] + late_ns, longest_ns

    return dict(zip(_SLACK, np.array(list(map(of, records))).T / 1e6, strict=True))


def _missed(records, slo):
    taken_ms = _taken_ms(records)
    return np.any([taken_ms[name] > limit for name, limit in slo.items()], axis=0).mean()
