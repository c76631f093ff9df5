"""One engine as a process: it holds responses, and can be paused, killed and started again."""

from workers.engine.metrics import Outcomes
from workers.engine.response import Generation
from workers.engine.scheduler import Costs, Engine, Job, Limits


class Replica:
    """Methods that return responses return those with news: a stream's first token, or an end."""

    def __init__(self, number: int, costs: Costs, limits: Limits) -> None:
        self.number, self._costs, self._limits = number, costs, limits
        self.pauses = 0  # that are under way: a stall may fall within a scenario's pause
        self._paused_ns = 0
        self._responses: dict[Job, Generation] = {}
        self._held: dict[Job, None] = {}  # jobs that came during a pause
        self.ever_used = False  # `used` is since its last start
        self.alive = False
        self.start()

    @property
    def load(self) -> int:
        """Its jobs, running or not."""
        return len(self._responses)

    @property
    def queued(self) -> int:
        return len(self._responses) - len(self.engine.running)

    def start(self) -> None:
        """With an empty cache, and its counters at zero."""
        if not self.alive:
            self.engine, self.outcomes = Engine(self._costs, self._limits), Outcomes()
            self.alive, self.used = True, False

    def kill(self, now_ns: int) -> list[Generation]:
        dropped = list(dict.fromkeys(self._responses.values()))
        for response in dropped:
            self.abort(response, now_ns)
        self.alive = False
        return dropped

    def pause(self, now_ns: int) -> None:
        self.pauses += 1
        if self.pauses == 1:
            self._paused_ns = now_ns

    def resume(self, now_ns: int) -> None:
        if self.pauses == 1:
            self.engine.delay(now_ns - self._paused_ns)
            for job in self._held:
                self.engine.add(job, now_ns)
            self._held.clear()
        self.pauses = max(0, self.pauses - 1)

    def accept(self, response: Generation) -> None:
        """It counts as load from now on, though its jobs reach the engine only with `enter`."""
        self.used = self.ever_used = True
        self._responses |= dict.fromkeys(response.jobs, response)

    def enter(self, response: Generation, now_ns: int) -> None:
        for job in filter(self._responses.__contains__, response.jobs):
            if self.pauses:
                self._held[job] = None
            else:
                self.engine.add(job, now_ns)

    def abort(self, response: Generation, now_ns: int) -> None:
        """Does nothing for a response that has ended, or that is another replica's."""
        for job in response.jobs:
            if self._responses.pop(job, None):
                self._held.pop(job, None)
                self.engine.abort(job)
                self.outcomes.finished["abort"] += 1
                response.end_ns, response.dropped = now_ns, True

    def advance(self, now_ns: int) -> list[Generation]:
        news: dict[Generation, None] = {}
        for job in dict.fromkeys(self.engine.advance(now_ns)):
            response = self._responses[job]
            if response.streamed and not response.begun:
                news[response] = None
            response.begun = True
            if job.ended:
                del self._responses[job]
                self.outcomes.add(job, response.arrived_ns, response.ask)
                if not any(map(self._responses.__contains__, response.jobs)):
                    response.end_ns = max(each.times_ns[-1] for each in response.jobs)
                    news[response] = None
        return list(news)
