"""One case, and how it is stored and served."""

from pathlib import Path

import msgspec
from msgspec import Struct

from orchestrator.scenario.read import build, read_settings
from tests.support.cases.shapes import ShapedEngine
from tests.support.virtual import engine
from workers.engine.scheduler import Engine
from workers.engine.service import Service
from workers.engine.settings import Settings

STORED = Path(__file__).parents[2] / "fixtures" / "cases.jsonl"


class Case(Struct, frozen=True, kw_only=True):
    seed: int
    traffic: str
    bound: str  # what its engines run out of
    extra: str  # what stands around them
    over: str
    dataset: dict
    load: dict
    flags: dict  # of the simulator
    collapse_at: int = 0  # with more waiting than this, a replica slows down
    shows_quota: bool = True
    shape: tuple[str, float, float] | None = None  # its name and size, and a usual batch
    slo: dict = {}
    # From long runs at the limit of the SLO:
    truth: float = 0  # the highest rate or concurrency that meets it
    error: float = 0  # the standard error of that, as a share of it
    requests_per_s: float = 0
    answer_s: float = 0  # the mean
    medians_ms: dict = {}  # at 70% of the truth
    requests_per_s_at_70: float = 0

    def scenario(self, *overrides):
        given = {"dataset": self.dataset, "load": self.load, "slo": self.slo}
        given |= {"serve": {"engine": "simulator"}, "tokenizer": {"mode": "none"}}
        replicas = self.flags["replicas"]
        flags = {name: value for name, value in self.flags.items() if name != "replicas"}
        routed = [f"serve.replicas={replicas}", f"serve.router.policy={flags.pop('routing')}"]
        keys = engine(**flags), *(routed if replicas > 1 else ()), f"search.over={self.over}"
        return build(read_settings(given, (*keys, *overrides)))

    def load_at(self, share):
        load = share * self.truth
        return load if self.over == "rate" else max(1, round(load))

    def new_service(self, settings: Settings):
        return _Service(settings, self)

    def new_engine(self, settings):
        if self.shape:
            return ShapedEngine(settings, *self.shape)
        return Engine(settings.costs(), settings.limits())

    def collapse(self, replica, settings):
        """Called at each arrival. A replica is at a third of its speed with three times the queue."""
        if self.collapse_at:
            factor = min(3, max(1, len(replica.engine.waiting) / self.collapse_at))
            replica.engine.set_costs(settings.costs(factor))


class _Service(Service):
    def __init__(self, settings, case):
        super().__init__(settings)
        self._case = case
        for replica in self.replicas:
            replica.engine = case.new_engine(settings)

    def _route(self, session, hashes):
        self._case.collapse(replica := super()._route(session, hashes), self.settings)
        return replica

    def submit(self, *arguments):
        response = super().submit(*arguments)
        if not self._case.shows_quota:
            response.headers = {k: v for k, v in response.headers.items() if "ratelimit" not in k}
        return response


def single_requests(prompt, output):
    """Only traffic, with lengths between those bounds."""
    lengths = {"input_tokens": prompt, "output_tokens": output}
    dataset = {name: {"min": low, "max": high} for name, (low, high) in lengths.items()}
    about = {"seed": 0, "traffic": "single", "bound": "nothing", "extra": "none", "over": "rate"}
    return Case(**about, dataset=dataset, load={}, flags={"replicas": 1, "routing": "round_robin"})


def stored_cases():
    cases = msgspec.json.Decoder(Case).decode_lines(STORED.read_bytes())
    return {case.seed: case for case in cases}
