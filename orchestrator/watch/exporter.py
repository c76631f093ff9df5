"""`telemetry.listen`: the live figures for Prometheus. A scrape reads the latest, and asks no client."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from orchestrator.errors import InputError
from orchestrator.watch.live import PERCENTS, Moment


class Exporter(Collector):
    def __init__(self, address: str) -> None:
        self.latest: Moment | None = None
        self.running = False
        host, _, port = address.rpartition(":")
        (registry := CollectorRegistry()).register(self)
        try:
            self._server = start_http_server(int(port), host.strip("[]"), registry)[0]
        except OSError as error:
            raise InputError(
                f"cannot listen on {address}: {error.strerror}. Change telemetry.listen."
            ) from None

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("tokenstorm_running", "Whether load is being sent.", self.running)
        if (now := self.latest) is None:
            return
        counts = now.counters
        totals = {
            "requests_sent": counts.started,
            "requests_ok": counts.ok,
            "output_tokens": counts.chunks,
        }
        totals |= {"requests_judged": counts.judged, "requests_missed": counts.missed}
        totals |= {"canaries": counts.canaries, "canaries_wrong": counts.wrong_canaries}
        for name, total in totals.items():
            yield CounterMetricFamily(f"tokenstorm_{name}", "Since the run began.", total)
        errors = CounterMetricFamily("tokenstorm_errors", "Failed requests.", labels=["kind"])
        for kind, total in counts.errors.items():
            errors.add_metric([kind], total)
        yield errors
        if self.running:
            yield from _gauges(now)


def _gauges(now: Moment) -> Iterator[Metric]:
    for name, figures in {"ttft": now.ttft_ms, "tpot": now.tpot_ms}.items():
        family = GaugeMetricFamily(
            f"tokenstorm_{name}_seconds", "In the last 10 s.", labels=["quantile"]
        )
        for percent, time_ms in zip(PERCENTS, figures, strict=False):
            family.add_metric([str(percent / 100)], time_ms / 1000)
        yield family
    levels = {
        "offered_requests_per_second": (now.offered_per_s, "In the last 3 s."),
        "finished_requests_per_second": (now.finished_per_s, "In the last 3 s."),
        "output_tokens_per_second": (now.tokens_per_s, "In the last 3 s."),
        "requests_in_flight": (now.counters.started - now.counters.ended, "Open now."),
        "slo_attainment": (now.attainment, "Since the warm-up."),
        "overloaded": (now.overloaded, "Whether the server is falling behind."),
        "client_headroom": (
            now.headroom,
            "The share of its core that the busiest client has left.",
        ),
        **{
            f"server_{name}": (value, "From the servers' own metrics.")
            for name, value in now.server.items()
        },
    }
    for name, (value, about) in levels.items():
        if value is not None:
            yield GaugeMetricFamily(f"tokenstorm_{name}", about, float(value))
