"""An engine's metrics, as Prometheus text under vLLM's names."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from workers.engine.scheduler import Engine, Job
from workers.engine.wording import MODEL, Ask

# fmt: off
_TTFT_BOUNDS_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0,
                  7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0, 2560.0)
_QUEUE_BOUNDS_S = (0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0,
                   120.0, 240.0, 480.0, 960.0, 1920.0, 7680.0)
# fmt: on
_Sample = tuple[str, str, float]  # the end of its name, its own labels, and its value


class _Histogram:
    def __init__(self, bounds_s: tuple[float, ...]) -> None:
        self._bounds_s, self._counts, self._sum_ns = bounds_s, [0] * (len(bounds_s) + 1), 0

    def add(self, time_ns: int) -> None:
        self._counts[bisect_left(self._bounds_s, time_ns / 1e9)] += 1
        self._sum_ns += time_ns

    def samples(self) -> Iterator[_Sample]:
        for bound, count in zip((*self._bounds_s, "+Inf"), accumulate(self._counts), strict=True):
            yield "_bucket", f',le="{bound}"', count
        yield "_count", "", sum(self._counts)
        yield "_sum", "", self._sum_ns / 1e9


class Outcomes:
    """Of the jobs that have ended."""

    def __init__(self) -> None:
        self.finished = dict.fromkeys(("stop", "length", "abort"), 0)
        self.pooled = 0  # embeddings and scores, whose one step makes no token
        self.ttft, self.queue_time = _Histogram(_TTFT_BOUNDS_S), _Histogram(_QUEUE_BOUNDS_S)

    def add(self, job: Job, arrived_ns: int, ask: Ask) -> None:
        assert job.admitted_ns is not None
        self.finished["length" if ask.finish_reason == "length" else "stop"] += 1
        self.pooled += ask.whole is not None
        self.ttft.add(job.times_ns[0] - arrived_ns)
        self.queue_time.add(job.admitted_ns - arrived_ns)


def prometheus_text(engines: dict[int, tuple[Engine, Outcomes]]) -> str:
    """Each is labelled with its number, as vLLM labels its data-parallel engines."""
    families: dict[str, list[str]] = {}
    for number, (engine, outcomes) in engines.items():
        labels = f'engine="{number}",model_name="{MODEL}"'
        for name, kind, samples in _families(engine, outcomes):
            lines = families.setdefault(name, [f"# TYPE vllm:{name} {kind}\n"])
            lines += (f"vllm:{name}{end}{{{labels}{own}}} {value}\n" for end, own, value in samples)
    return "".join(line for lines in families.values() for line in lines)


def _families(engine: Engine, outcomes: Outcomes) -> Iterator[tuple[str, str, list[_Sample]]]:
    kv, totals, limits = engine.kv, engine.totals, engine.limits
    for name, value in {
        "num_requests_running": len(engine.running),
        "num_requests_waiting": len(engine.waiting),
        "kv_cache_usage_perc": (kv.blocks - kv.free) / kv.blocks,
        "prompt_tokens_total": totals.prompt_tokens,
        "generation_tokens_total": totals.output_tokens - outcomes.pooled,
        "prefix_cache_queries_total": totals.queried_tokens,
        "prefix_cache_hits_total": totals.cached_tokens,
        "num_preemptions_total": totals.preemptions,
    }.items():
        yield name, "counter" if name.endswith("_total") else "gauge", [("", "", value)]
    reasons = outcomes.finished.items()
    yield (
        "request_success_total",
        "counter",
        [("", f',finished_reason="{r}"', n) for r, n in reasons],
    )
    yield "time_to_first_token_seconds", "histogram", list(outcomes.ttft.samples())
    yield "request_queue_time_seconds", "histogram", list(outcomes.queue_time.samples())
    config = {
        "block_size": limits.block_tokens,
        "enable_prefix_caching": limits.caching,
        "kv_cache_size_tokens": kv.blocks * limits.block_tokens,
        "num_gpu_blocks": kv.blocks,
    }
    yield "cache_config_info", "gauge", [("", "".join(f',{k}="{v}"' for k, v in config.items()), 1)]
