"""Looks at a run once a round: it shows the progress, and says when the run must end early."""

from collections.abc import Callable

from orchestrator.deployment.replicas import Replicas
from orchestrator.deployment.scrape import Scraper
from orchestrator.plan.plan import Plan
from orchestrator.plan.size import Size
from orchestrator.scenario.tenants import loosest_target
from orchestrator.store.manifest import Ending, Manifest
from orchestrator.watch.early_stop import StopRule
from orchestrator.watch.exporter import Exporter
from orchestrator.watch.falling_behind import FallingBehind
from orchestrator.watch.live import Live
from orchestrator.watch.liveness import Liveness
from orchestrator.watch.progress import PredictingProgress, Progress
from orchestrator.watch.refused_key import RefusedKey
from workers.client.counters import Counters


class Watch:
    def __init__(
        self,
        start: Manifest,
        plan: Plan,
        size: Size | None,
        liveness: Liveness,
        scraper: Scraper,
        servers: Replicas | None,
        stop_rule: StopRule | None,
        exporter: Exporter | None,
        key_patience_s: Callable[[], float],
    ) -> None:
        self._liveness, self._scraper, self._servers = liveness, scraper, servers
        self._stop_rule, self._exporter, self._disturbed = stop_rule, exporter, False
        last_due_s = size.last_due_s if size and not plan.closed_loop else None
        target = loosest_target(start.scenario)
        self._behind = FallingBehind(plan, start.start_ns, last_due_s, target)
        total = size.end_index if size and start.stop_ns is None else None
        seconds = plan.stop_s if total is None else None
        self._progress = (
            PredictingProgress(seconds, total)
            if start.predicted
            else Progress(seconds, total, plan.load.warmup, target or start.scenario.slo.attainment)
        )
        self._live = Live(has_slo=target is not None)
        self._key = RefusedKey(start.start_ns, key_patience_s)

    def event_began(self, news: str) -> None:
        """From now on a silent server does not end the run: its silence is being measured."""
        self._disturbed = True
        self._progress.announce(news)

    def __call__(self, elapsed_s: float, counters: Counters) -> Ending | None:
        if news := self._behind.news(elapsed_s, counters):
            self._progress.announce(news)
        behind, scraped = self._behind, self._scraper.latest
        now = self._live.moment(
            elapsed_s, counters, scraped, overloaded=behind.overloaded, frozen=behind.freezes.frozen
        )
        self._progress.update(now)
        if self._exporter is not None:
            self._exporter.latest, self._exporter.running = now, True
        death = None if self._disturbed else self._liveness.death(elapsed_s, counters)
        if self._servers and (exited := self._servers.death()):
            when = f"{elapsed_s:.1f} s into the run"
            death = f"The target died {when}. {self._liveness.lately()} The {exited}"
        if death:
            return Ending("target_died", death)
        if self._key.has_lasted(elapsed_s, counters):
            return Ending("key_refused", "The server refused our key.")
        return self._stop_rule(elapsed_s, counters) if self._stop_rule else None

    def confirmed(self, ending: Ending, counters: Counters) -> Ending:
        """A run may end before the server's death is certain, so ask it once more."""
        if ending.state != "complete" or self._disturbed:
            return ending
        if not (death := self._liveness.death_at_end(counters)):
            return ending
        exited = self._servers and self._servers.death(wait_s=2)
        return Ending("target_died", f"{death} The {exited}" if exited else death)

    def close(self) -> None:
        self._progress.close()
        if self._exporter is not None:
            self._exporter.running = False
