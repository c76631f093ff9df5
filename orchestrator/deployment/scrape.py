"""Samples the servers' metrics and GPUs during a run, into telemetry.parquet."""

import tempfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from orchestrator.clock import Clock, SideTask, StopTask
from orchestrator.deployment.metrics import read_metrics
from orchestrator.deployment.replicas import Replicas
from orchestrator.errors import StorageError
from orchestrator.scenario.endpoints import parse_url, plain_endpoint, route_url
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import url_labels
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import TELEMETRY
from workers.model.target import Endpoint, Target
from workers.transport.fetch import Fetch, HttpRequest

_SCHEMA = pa.schema(
    {"time_ns": pa.int64(), "source": pa.string(), "metric": pa.string(), "value": pa.float64()}
)
_ROWS_IN_MEMORY, _PREDICTED_ROUNDS = 10_000, 30
_SETTLE_NS = 500_000_000  # counters trail the last token a little


def metrics_calls(scenario: Scenario, endpoints: list[Endpoint]) -> list[HttpRequest]:
    own = endpoints if scenario.serve.engine or scenario.predicts else []
    calls = [HttpRequest(endpoint, route_url(endpoint, "/metrics")) for endpoint in own]
    for text in scenario.telemetry.metrics_urls:
        url = parse_url(text, "telemetry.metrics_urls")
        url = url if url.path != "/" else url.with_path("/metrics", keep_query=True)
        # The target's key goes to the target alone.
        endpoint = plain_endpoint(url)
        if same := [e for e in endpoints if e.url.startswith(f"{url.origin()}/")]:
            held_back = same[0].headers_after_401
            endpoint = replace(plain_endpoint(url, same[0].headers), headers_after_401=held_back)
        calls.append(HttpRequest(endpoint, endpoint.url))
    return calls


class Scraper:
    def __init__(
        self,
        scenario: Scenario,
        target: Target,
        servers: Replicas | None,
        clock: Clock,
        fetch: Fetch,
    ) -> None:
        """`target` has each replica's own endpoint."""
        self._target, self._servers, self._disturbed = target, servers, bool(scenario.events)
        self.latest: dict[str, list[float]] = {}  # each metric's values in the last round
        self._interval_s = scenario.telemetry.interval
        if scenario.predicts:  # where a scrape takes as long as many requests
            self._interval_s = max(
                self._interval_s, (scenario.load.length_s or 120) / _PREDICTED_ROUNDS
            )
        self._calls = metrics_calls(scenario, target.endpoints)
        self._labels = url_labels([call.url for call in self._calls])
        self._rows: list[tuple[int, str, str, float]] = []
        self._rounds, self._failures = 0, Counter[str]()
        self._spool = tempfile.SpooledTemporaryFile(1 << 24)  # noqa: SIM115 (closed in finish)
        self._writer: pq.ParquetWriter | None = None
        self._clock, self._fetch = clock, fetch
        self._stop: StopTask | None = None

    def start(self) -> None:
        if self._calls:
            self._sample()
            self._stop = self._clock.start(self._sample_often())

    def stop(self, *, settle: bool) -> None:
        if self._stop is not None:
            self._stop(None)
            if settle:
                self._clock.sleep_until(self._clock.now_ns() + _SETTLE_NS)
                self._sample()

    def finish(self, folder: Folder, *, settle: bool) -> list[str]:
        """Write the samples, and return any warnings."""
        self.stop(settle=settle)
        warnings = [
            f"{failures} of {self._rounds} scrapes of {label} gave no metrics that we know."
            for label, failures in self._failures.items()
            if failures == self._rounds or not self._disturbed
        ]
        with self._spool:
            self._spill()
            if self._writer is not None:
                self._writer.close()
                self._spool.seek(0)
                try:
                    folder.write(TELEMETRY, self._spool.read())
                except StorageError as error:
                    warnings.append(f"The telemetry is lost: {error}.")
        return warnings

    def _sample_often(self) -> SideTask:
        while True:
            yield self._clock.now_ns() + int(self._interval_s * 1e9)
            self._sample()

    def _sample(self) -> None:
        at_ns = self._clock.now_ns()
        self._rounds += 1
        latest: dict[str, list[float]] = {}
        answers = self._fetch(self._target, self._calls, 2)
        for place, (label, answer) in enumerate(zip(self._labels, answers, strict=True)):
            call = self._calls[place]
            if self._rounds == 1 and answer.body[:1] == b"[" and call.url.endswith("/metrics"):
                # TensorRT-LLM has JSON there.
                url = call.url.removesuffix("/metrics") + "/prometheus/metrics"
                self._calls[place] = HttpRequest(call.endpoint, url)
                (answer,) = self._fetch(self._target, [self._calls[place]], 2)
            found = read_metrics(
                answer.body.decode(errors="replace") if answer.status == 200 else ""
            )
            self._rows += [(at_ns, gpu or label, name, value) for gpu, name, value in found]
            for _, name, value in found:
                latest.setdefault(name, []).append(value)
            if not found:
                self._failures[label] += 1
        self.latest = latest
        if self._servers is not None:
            self._rows += [(at_ns, *sample) for sample in self._servers.gpu_samples()]
        if len(self._rows) > _ROWS_IN_MEMORY:
            self._spill()

    def _spill(self) -> None:
        if self._rows:
            if self._writer is None:
                self._writer = pq.ParquetWriter(self._spool, _SCHEMA, compression="zstd")
            self._writer.write_table(pa.table(list(zip(*self._rows, strict=True)), _SCHEMA))
            self._rows = []
