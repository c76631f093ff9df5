"""Looks at a run once a round: it shows the progress, and says when the run must end early."""

from orchestrator.deployment.scrape import Scraper
from orchestrator.deployment.servers import Servers
from orchestrator.run.events import Events
from orchestrator.run.prepare import Prepared
from orchestrator.store.manifest import Ending
from orchestrator.watch.early_stop import StopRule
from orchestrator.watch.exporter import Exporter
from orchestrator.watch.falling_behind import FallingBehind
from orchestrator.watch.live import Live
from orchestrator.watch.liveness import Liveness
from orchestrator.watch.progress import Progress
from workers.client.counters import Counters


class Watch:
    def __init__(
        self,
        prepared: Prepared,
        servers: Servers | None,
        rule: StopRule | None,
        scraper: Scraper,
        exporter: Exporter | None,
    ) -> None:
        plan, size, manifest = prepared.plan, prepared.size, prepared.manifest
        self._servers, self._stop_rule = servers, rule
        last_due_s = size.last_due_s if size and not plan.closed_loop else None
        self._behind = FallingBehind(plan, manifest.start_ns, last_due_s)
        self._liveness = Liveness(prepared.assignments[0].target, manifest.start_ns)
        total = size.end_index if size and manifest.stop_ns is None else None
        slo, seconds = prepared.scenario.slo, plan.stop_s if total is None else None
        self._progress = Progress(seconds, total, plan.load.warmup, slo.attainment)
        self._live, self._scraper, self._exporter = (
            Live(has_slo=bool(slo.limits)),
            scraper,
            exporter,
        )
        self.events = Events(prepared, servers, self._progress.announce)

    def __call__(self, elapsed_s: float, counters: Counters) -> Ending | None:
        if news := self._behind.news(elapsed_s, counters):
            self._progress.announce(news)
        now = self._live.moment(
            elapsed_s, counters, self._scraper.latest, overloaded=self._behind.overloaded
        )
        self._progress.update(now)
        if self._exporter is not None:
            self._exporter.latest, self._exporter.running = now, True
        # Once an event has struck, silence is what is being measured.
        death = None if self.events.begun else self._liveness.death(elapsed_s, counters)
        if self._servers and (exited := self._servers.death()):
            when = f"{elapsed_s:.1f} s into the run"
            death = f"The target died {when}. {self._liveness.lately()} The {exited}"
        if death:
            return Ending("target_died", death)
        return self._stop_rule(elapsed_s, counters) if self._stop_rule else None

    def confirmed(self, ending: Ending, counters: Counters) -> Ending:
        """A run can be over before a death is certain."""
        if ending.state != "complete" or self.events.begun:
            return ending
        if not (death := self._liveness.death_at_end(counters)):
            return ending
        exited = self._servers and self._servers.death(wait_s=2)
        return Ending("target_died", f"{death} The {exited}" if exited else death)

    def close(self) -> None:
        self.events.close()
        self._progress.close()
        if self._exporter is not None:
            self._exporter.running = False
