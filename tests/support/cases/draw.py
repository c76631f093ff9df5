"""Draws a case from a seed.

The traffic comes first. The engines' costs and limits are then drawn so that they run out near a
rate of 3 to 12 requests/s, which keeps a search quick. The SLO is some multiple of what the
deployment does under a light load.
"""

import math
from random import Random

import numpy as np
from msgspec.structs import replace

from tests.support.cases.case import Case
from tests.support.cases.long_run import Traffic, long_run

TRAFFIC = ("single", "long_prompts", "chats", "agents", "long_answers", "bursts", "mix")
EXTRAS = ("none", "none", "quota_requests", "quota_tokens", "shedding", "collapse", "cold_start")
_SLACK = {"ttft_ms": (2, 10), "tpot_ms": (1.3, 3), "e2e_ms": (1.3, 3), "max_itl_ms": (1.5, 4)}


class Dice(Random):
    def scale(self, low, high):
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def lengths(self, low, high, spread=(0.7, 1.5)):
        mean = round(self.scale(low, high))
        std = round(mean * self.uniform(*spread))
        return {"mean": mean, "std": std, "distribution": "lognormal", "min": 2, "max": 8 * mean}


def drawn(seed, *, extra=None, shape=None):
    """Returns the case, its traffic, and about the rate at which it runs out."""
    dice = Dice(f"case {seed}")
    kind, drawn_extra = dice.choice(TRAFFIC), dice.choice(EXTRAS)
    extra = extra or drawn_extra
    sessions = kind in ("chats", "agents", "mix")
    bound = dice.choice(["batch", "kv", "prefill", *["cache"] * 2 * sessions])
    over = "rate" if kind == "bursts" or dice.random() < 0.65 else "concurrency"
    load = {"think_time": round(dice.scale(3, 20), 1)} if kind in ("chats", "mix") else {}
    if kind == "bursts":
        load = {"arrivals": "gamma", "burstiness": round(dice.scale(0.15, 0.5), 2)}
    about = {"seed": seed, "traffic": kind, "bound": bound, "extra": extra, "over": over}
    flags = {"replicas": 1, "routing": "round_robin"}
    case = Case(**about, dataset=dataset_of(dice, kind), load=load, flags=flags)
    traffic, rate = Traffic(case), dice.scale(3, 12)
    case = replace(case, flags=engines_for(dice, case, traffic, rate))
    if shape:
        most = case.flags["max_batch"]
        case = replace(case, shape=(*shape, most if bound == "batch" else max(2, (most - 32) / 4)))
    case, rate = _with_extra(dice, case, traffic, rate)
    return replace(case, slo=_slo(dice, case, traffic, rate)), traffic, rate


def dataset_of(dice, kind):
    if kind == "mix":
        other = dataset_of(dice, dice.choice(["chats", "agents"])) | {"weight": dice.randint(1, 3)}
        return {"mix": {"single": dataset_of(dice, "single") | {"weight": 6}, "sessions": other}}
    if kind == "agents":
        steps = dice.randint(5, 10)
        agent = {"steps": {"mean": steps, "std": steps / 3, "min": 2}, "max_context": 6000}
        agent |= {"tool_time": round(dice.scale(1, 10), 1), "subagents": dice.randint(3, 10) / 10}
        lengths = {"input_tokens": dice.lengths(80, 250), "output_tokens": dice.lengths(30, 120)}
        return {"kind": "agent", "prefix_tokens": dice.randint(400, 1200), "agent": agent} | lengths
    if kind == "chats":
        lengths = {"input_tokens": dice.lengths(50, 200), "output_tokens": dice.lengths(40, 150)}
        return {"turns": dice.randint(3, 8)} | lengths
    inputs, outputs = {
        "long_prompts": ((1500, 4000, (0.3, 0.7)), (30, 100)),
        "long_answers": ((100, 400), (300, 700, (0.2, 0.7))),
    }.get(kind, ((100, 600), (40, 200)))
    return {"input_tokens": dice.lengths(*inputs), "output_tokens": dice.lengths(*outputs)}


def engines_for(dice, case, traffic, rate):
    replicas, bound = dice.choice([1, 1, 1, 2, 3, 4, 8]), case.bound
    own_rate, sessions = rate / replicas, traffic.mean_steps > 1
    prefill = dice.uniform(0.7, 0.85) if bound == "prefill" else dice.uniform(0.1, 0.35)
    decode = dice.uniform(0.03, 0.1) if bound == "prefill" else dice.uniform(0.1, 0.35)
    step_ms = dice.scale(10, 40) * min(1, 2 * (1 - prefill - decode))
    if case.traffic == "long_answers":
        step_ms = 1000 * dice.scale(20, 150) * (1 - prefill - decode) / traffic.output
    tokens_per_s, by_context = own_rate * traffic.output, dice.uniform(0.1, 0.6)
    answer_s = traffic.output * step_ms / 1000 / (1 - prefill - decode)
    batch, prefill_ms = own_rate * answer_s, 1000 * prefill / (own_rate * traffic.fresh)
    routing = ["session", "prefix"] if sessions else ["round_robin", "least_busy"]
    flags = {
        "replicas": replicas,
        "routing": dice.choice(routing),
        "scheduling": dice.choice(["mixed", "prefill_first"]),
        "step_ms": step_ms,
        "prefill_ms": prefill_ms,
        "decode_ms": 1000 * decode * (1 - by_context) / tokens_per_s,
        "context_ns": 1e9 * decode * by_context / tokens_per_s / traffic.context,
        "batch_tokens": int(np.clip(dice.scale(100, 600) / prefill_ms, 256 + 4 * batch, 16384)),
        "max_batch": max(3, round(batch)) if bound == "batch" else round(32 + 4 * batch),
        "block_tokens": 64,
        "cache_tokens": 2_000_000 if sessions else 0,
    }
    if bound == "kv":
        flags["kv_tokens"] = round(max(batch * traffic.context, traffic.longest + 128))
    if bound == "cache":
        alive = own_rate * (answer_s + traffic.pause_s)
        flags["cache_tokens"] = round(dice.uniform(0.8, 1.5) * alive * traffic.context)
    return {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in flags.items()}


def _with_extra(dice, case, traffic, rate):
    flags, changes = {}, {}
    if case.extra.startswith("quota"):
        rate *= dice.uniform(0.5, 0.8)
        each = 1 if case.extra == "quota_requests" else traffic.prompt + traffic.output
        burst_s = min(60, round(dice.scale(3, 120)))
        flags = {case.extra: float(f"{rate * each:.3g}"), "quota_burst_s": burst_s}
        changes = {"shows_quota": dice.random() < 0.5}
    elif case.extra == "shedding":
        flags = {"max_queue": dice.randint(2, 10)}
    elif case.extra == "collapse":
        changes = {"collapse_at": dice.randint(20, 50)}
    elif case.extra == "cold_start":
        flags = {"cold_s": round(dice.scale(5, 40)), "cold_factor": dice.randint(2, 8)}
    return replace(case, flags=case.flags | flags, **changes), rate


def _slo(dice, case, traffic, rate):
    attainment = dice.choice([0.9, 0.9, 0.95, 0.95, 0.95, 0.99, 0.99, 0.99, 0.99, 0.999])
    names = [dice.choice(["ttft_ms", *_SLACK])]
    if names[0] in ("tpot_ms", "max_itl_ms"):  # which no queue breaks
        names += ["ttft_ms"] * (case.over == "concurrency" or dice.random() < 0.5)
    light = long_run(replace(case, over="rate"), traffic, 0.2 * rate, 10_000, seed=0, names=names)
    usual_ms = {name: np.nanquantile(light.taken_ms[name], attainment) for name in names}
    limits = {name: dice.scale(*_SLACK[name]) * usual_ms[name] for name in names}
    return {name: float(f"{ms:.2g}") for name, ms in limits.items()} | {"attainment": attainment}
