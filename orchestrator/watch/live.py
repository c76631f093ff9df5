"""The figures of the last few seconds, from the clients' running counts."""

from collections import deque
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean

from workers.client.counters import BUCKETS_AN_OCTAVE, Counters

_RATES_OVER_S, _LATENCIES_OVER_S = 3, 10
PERCENTS = (50, 90, 99)


@dataclass(frozen=True)
class Moment:
    elapsed_s: float
    counters: Counters
    overloaded: bool
    frozen: bool
    offered_per_s: float
    finished_per_s: float
    tokens_per_s: float
    ttft_ms: list[float]  # at PERCENTS, to within 2%; empty if there was none
    tpot_ms: list[float]
    attainment: float | None  # since the warm-up
    server: dict[str, float]  # running, waiting, kv_cache_use and cache_hit_share, where known

    @property
    def alarm(self) -> str:
        return "FROZEN" if self.frozen else "OVERLOADED" * self.overloaded

    @property
    def headroom(self) -> float:
        """How much of its core the busiest client has left."""
        return max(0, 1 - self.counters.cpu_share)


class Live:
    def __init__(self, *, has_slo: bool) -> None:
        self._has_slo = has_slo
        self._past: deque[tuple[float, Counters, dict[str, float]]] = deque([(0, Counters(), {})])

    def moment(
        self,
        elapsed_s: float,
        now: Counters,
        scraped: dict[str, list[float]],
        *,
        overloaded: bool,
        frozen: bool = False,
    ) -> Moment:
        past, totals = self._past, {name: sum(values) for name, values in scraped.items()}
        while len(past) > 1 and past[1][0] < elapsed_s - _LATENCIES_OVER_S:
            past.popleft()
        then_s, then, _ = next(
            (p for p in reversed(past) if p[0] < elapsed_s - _RATES_OVER_S), past[0]
        )
        span_s, first = max(elapsed_s - then_s, 1e-3), past[0][1]
        server = {name: total for name, total in totals.items() if name in ("running", "waiting")}
        if "kv_cache_use" in scraped:
            server["kv_cache_use"] = fmean(scraped["kv_cache_use"])
        earlier = next((each for _, _, each in past if each), totals)
        grown = {name: total - earlier.get(name, total) for name, total in totals.items()}
        asked = grown.get("cache_query_tokens") or grown.get("prompt_tokens", 0)
        if asked > 0 and 0 <= grown.get("cache_hit_tokens", -1) <= asked:
            server["cache_hit_share"] = grown["cache_hit_tokens"] / asked
        past.append((elapsed_s, now, totals))
        return Moment(
            elapsed_s,
            now,
            overloaded,
            frozen,
            max(0, now.started - then.started) / span_s,
            max(0, now.ok - then.ok) / span_s,
            max(0, now.chunks - then.chunks) / span_s,
            _percentiles(now.ttfts, first.ttfts),
            _percentiles(now.tpots, first.tpots),
            1 - now.missed / now.judged if self._has_slo and now.judged else None,
            server,
        )


def _percentiles(now: dict[int, int], before: dict[int, int]) -> list[float]:
    buckets = sorted(now)
    so_far = list(accumulate(max(0, now[bucket] - before.get(bucket, 0)) for bucket in buckets))
    if not so_far or not so_far[-1]:
        return []
    places = (
        next(n for n, count in enumerate(so_far) if count >= p / 100 * so_far[-1]) for p in PERCENTS
    )
    return [2 ** ((buckets[place] - 0.5) / BUCKETS_AN_OCTAVE) for place in places]
