"""How wrong a twin may be about some traffic.

The check gave its error on traffic like that of its probes. Two things add to that: costs that the
probes could not tell apart, as far as this traffic mixes them differently; and every doubling past
the most that was probed. A limit that was never reached is taken at its lower bound, so it widens
only the hopeful end of an interval.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from orchestrator.columns.percentiles import Floats
from orchestrator.console import counted
from orchestrator.scenario.schema import TwinKeys
from orchestrator.steps.costs import pairs
from orchestrator.steps.timings import open_at, sum_at
from orchestrator.store.twin import Twin
from orchestrator.twin.replay import Times, replay
from orchestrator.twin.traffic import Traffic
from workers.engine.routing import BLIND_ROUTINGS
from workers.engine.scheduler import Costs
from workers.engine.settings import Settings

_FOR_A_DOUBLING = 0.12
_NEAR = 1.2  # times the most that was probed, which is not yet beyond it
_LIFTED = 8  # times the batch's lower bound, at the hopeful end
_KV_ERROR = 0.04  # of a size that was reached
_RESERVED = 0.5  # of the answers' rest, for which SGLang may keep room unseen by the probes
_ENDLESS_KV = 10**9  # tokens. A slow server's probes may fill only a tiny part of its cache.


@dataclass(frozen=True)
class Margin:
    speed: float  # these three as in `ModelError`
    ttft: float
    tpot: float
    beyond: list[str]  # how the question lies beyond what was probed, in words
    hopeful: Settings  # with the lower bounds that held it back lifted
    hoped: Traffic  # likewise
    wary: Settings  # at the other end

    def ends(self, traffic: Traffic, *, gaps: bool) -> tuple[Times, Times]:
        """The replays at the quick and the slow end."""
        quick = replay(self.hoped, self.hopeful, math.exp(-self.speed), gaps=gaps)
        slow = replay(traffic, self.wary, math.exp(self.speed), gaps=gaps)
        ttft, tpot = math.exp(self.ttft), math.exp(self.tpot)
        return quick.stretched(1 / ttft, 1 / tpot), slow.stretched(ttft, tpot)


def margin_of(
    twin: Twin, keys: TwinKeys, traffic: Traffic, times: Times, every_hit: Traffic | None = None
) -> Margin:
    """`times` are the twin's own. `every_hit` is the traffic with a cache that drops nothing."""
    model, probed, settings = twin.model, twin.probed, twin.model.settings(keys)
    streams, context = _levels(traffic, times)
    longest, beyond, doublings = np.quantile(traffic.prompt + traffic.output, 0.95), [], 0.0
    for amount, most, words in (
        (longest, probed.request_tokens, "Requests have {:,.0f} tokens"),
        (np.quantile(streams, 0.9), probed.streams, "A replica runs {:,.0f} streams"),
        (
            np.quantile(context, 0.9),
            probed.context_tokens,
            "A replica holds {:,.0f} tokens of context",
        ),
    ):
        doublings = max(doublings, math.log2(max(1, amount / most)))
        beyond += [f"{words.format(amount)}, and the probes went up to {most:,}."] * bool(
            amount > _NEAR * most
        )

    read = float(np.quantile(traffic.prompt - traffic.cached, 0.9) + np.median(streams))
    most = min(model.batch_tokens.value, max(probed.request_tokens, probed.streams))
    if (tokens := min(settings.batch_tokens, read)) > _NEAR * most and keys.batch_tokens:
        # Small steps may have hidden their prompts' cost behind that of reading the weights.
        doublings = max(doublings, 2 * math.log2(tokens / most))
        beyond.append(f"A step has {tokens:,.0f} tokens, and the probes went up to {most:,}.")

    hopeful = settings
    never = "The probes never reached the server's limit on {}: it is at least {}."
    if not (model.max_streams.reached or keys.max_streams) and streams.max() >= settings.max_batch:
        hopeful = structs.replace(hopeful, max_batch=_LIFTED * settings.max_batch)
        beyond.append(never.format("the batch", counted(settings.max_batch, "stream")))
    # Long requests can be held back while much of the cache is free.
    is_full = context.max() + longest > 0.85 * settings.kv_tokens
    if is_full and not (model.kv_tokens.reached or keys.kv_tokens):
        hopeful = structs.replace(hopeful, kv_tokens=_ENDLESS_KV)
        beyond.append(never.format("the KV cache", counted(settings.kv_tokens, "token")))
    wary = settings
    if is_full and model.kv_tokens.reached:
        unsure = _KV_ERROR * (not keys.kv_tokens)
        hopeful = structs.replace(hopeful, kv_tokens=round((1 + unsure) * settings.kv_tokens))
        if (model.scheduling, model.admission) == ("prefill_first", "prompt"):
            unsure += _RESERVED * _share_to_come(traffic)
        least = min(settings.kv_tokens, int((traffic.prompt + traffic.output).max()) + 256)
        wary = structs.replace(wary, kv_tokens=max(least, round(settings.kv_tokens / (1 + unsure))))
    told = model.cache_tokens.reached or keys.cache_tokens is not None
    crowded = hopeful.kv_tokens == _ENDLESS_KV  # so that running requests pushed out the rest
    hoped, missed = traffic, (every_hit or traffic).cached.mean() - traffic.cached.mean()
    if (
        every_hit
        and (crowded or not told)
        and not scatters(keys)
        and missed > 0.05 * traffic.prompt.mean() + settings.block_tokens
    ):
        hoped = every_hit
        if not told:
            beyond.append(never.format("the prefix cache", counted(settings.cache_tokens, "token")))

    work = work_of(traffic, 1 / np.mean(1 / streams))
    unknown = cost_error(model.costs, twin.error.covariance, work)
    speed = math.hypot(twin.error.speed, unknown) + _FOR_A_DOUBLING * doublings
    return Margin(speed, twin.error.ttft, twin.error.tpot, beyond, hopeful, hoped, wary)


def scatters(keys: TwinKeys) -> bool:
    """Whether the router itself loses cache hits, which it does at any load and with any cache."""
    return keys.replicas > 1 and keys.routing in BLIND_ROUTINGS


def _share_to_come(traffic: Traffic) -> float:
    """The tokens that running requests have yet to write, over those that they hold."""
    output = traffic.output.astype(np.float64)
    return float(output @ output / 2 / (output @ (traffic.prompt + output / 2)))


def work_of(traffic: Traffic, streams: float) -> Floats:
    """How much it has of what each of the five chief costs is for."""
    prompt, output = traffic.prompt.astype(np.float64), traffic.output.astype(np.float64)
    fresh, context = (prompt - traffic.cached).clip(1), output * (prompt + output / 2)
    return np.array(
        [each.sum() for each in (output / streams, output, context, fresh, pairs(prompt, fresh))]
    )


def straight_costs(costs: Costs) -> Floats:
    return np.array(structs.astuple(costs)[:5])


def cost_error(costs: Costs, covariance: list[list[float]], work: Floats) -> float:
    """Two standard errors of the time that this work takes, as a share of it."""
    spread_ns = math.sqrt(max(0, work @ np.array(covariance) @ work)) if covariance else 0
    whole_ns = work @ straight_costs(costs) + work[0] * costs.bend_ns(work[1] / work[0])
    return math.log1p(2 * spread_ns / whole_ns)


def with_every_hit(traffic: Traffic, ideal: Floats) -> Traffic:
    return replace(traffic, cached=np.maximum(traffic.cached, ideal.astype(np.int64)))


def _levels(traffic: Traffic, times: Times) -> tuple[Floats, Floats]:
    """The streams of each request's replica halfway through its answer, and their context."""
    apart_s = times.replica * (times.last_s.max() + 1)
    first_s, last_s = times.first_s + apart_s, times.last_s + apart_s
    middle_s, own = (first_s + last_s) / 2, traffic.prompt - traffic.prefix + traffic.output / 2
    streams = open_at(first_s, last_s, middle_s).clip(1) * 1.0
    return streams, sum_at(first_s, last_s, own, middle_s) + traffic.prefix
