"""A search's result, as capacity.json has it. docs/capacity.md describes each field."""

from msgspec import Struct

from orchestrator.errors import Exit
from orchestrator.findings import Finding
from orchestrator.store.diagnosis import Diagnosis
from orchestrator.store.folder import Folder
from orchestrator.store.twin import Confirmation
from orchestrator.store.upgrade import FORMAT_VERSION, read_upgraded
from orchestrator.store.verdict import Limit, LoadResult
from orchestrator.study.replayed import Replayed
from orchestrator.study.sizing import UNITS, Sizing

CAPACITY = "capacity.json"


class Demand(Struct, frozen=True):
    requests_per_s: float
    replicas: int
    gpus: int | None
    cost_per_hour: float | None
    replicas_by_estimate: int | None
    spare: int = 0  # of those replicas
    replicas_at_most: int | None = None  # within a twin's error


class TenantSlo(Struct, frozen=True):
    limits: dict[str, float]
    attainment: float


class Capacity(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    over: str
    capacity: float | int | None
    estimate: float | int | None = None
    interval: tuple[float | int, float | int] | None = None
    low: float | int | None
    high: float | int | None
    limited_by: str
    cause: Limit | None = None  # the `limited_by` of the verdict at `high`, which can say more
    diagnosis: Diagnosis | None = None  # of the lowest load that was missed and shows a cause
    wrong_answers_at: float | int | None = None  # the lowest load at which they were seen
    limits: dict[str, float]
    attainment: float | None
    tenants: dict[str, TenantSlo] = {}  # in place of those two, if they differ between tenants
    tenant: str | None = None  # whose rate was raised
    counts_sessions: bool = False  # that one is a chain
    fixed_rates: dict[str, float] = {}  # of the tenants that stayed as they were
    limited_tenant: str | None = None  # that missed its SLO above the limit
    refused_share: float | None = None  # of the requests at `capacity`
    output_tokens_per_s: float | None
    gpus: int | None
    capacity_per_gpu: float | None
    cost_per_million_output_tokens: float | None = None
    demand: Demand | None = None
    rate_limit_per_s: float | None = None  # the most that the server lets through
    replayed: Replayed | None = None  # by a search over the scale; of several, the hardest stretch
    unconfirmed_s: list[float] = []  # the starts of the rivals for whose sake there is no capacity
    peak_requests_per_s: float | None = None  # of the trace, at the scale that is the capacity
    budget_needed_s: float | None = None  # if the search was too short to rely on
    outdone: bool = False  # a tuning ended it early, since another setting surely takes more
    findings: list[Finding] = []  # of its points, where they change what the answer means
    simulated: bool
    predicted: bool = False
    confirm: Confirmation | None = None  # these four are a twin's
    confirm_dir: str | None = None  # the predicted run to compare that with, within its folder
    streams: float | None = None  # open on a replica at the capacity
    sizing: Sizing | None = None
    points: int
    exit_code: Exit
    answer: str = ""

    @property
    def load(self) -> LoadResult:
        """It met a load if it found a capacity, and no answers were wrong."""
        if self.exit_code:
            return "unknown"
        if self.wrong_answers_at or self.low is None:
            return "missed"
        return "met" if self.capacity else "unknown"

    @property
    def unit(self) -> str:
        unit = "sessions/s" if self.counts_sessions else UNITS.get(self.over, self.over)
        return f"{unit} of {self.tenant}" if self.tenant else unit


def read_capacity(folder: Folder) -> Capacity | None:
    return read_upgraded(folder, CAPACITY, Capacity) if folder.has(CAPACITY) else None
