"""manifest.json: all that the reducer must know of a run besides its records."""

import math
from typing import Any, Literal

from msgspec import Struct

from orchestrator.errors import InputError
from orchestrator.findings import Finding
from orchestrator.scenario.schema import Scenario
from orchestrator.store.folder import Folder
from orchestrator.store.twin import Twin
from orchestrator.store.upgrade import FORMAT_VERSION, read_upgraded
from workers.model.assignment import Stage
from workers.model.start import Start

MANIFEST, SUMMARY = "manifest.json", "summary.json"
REQUESTS, TELEMETRY = "requests.parquet", "telemetry.parquet"
SERIES = "series.json"  # marks the folder of a sweep or a search
# A folder that still says "running" with no driver behind it is one whose driver was killed.
State = Literal[
    "running", "complete", "interrupted", "cut_short", "target_died", "key_refused", "aborted"
]
StopReason = Literal["clearly_failed", "out_of_time", "outdone"]  # why a study cut a run short


class Ending(Struct, frozen=True):
    state: State
    detail: str | None = None  # in words, for people only
    stop_reason: StopReason | None = None


class ClockReading(Struct, frozen=True):
    at_ns: int
    offset_ns: int  # added to the client's monotonic clock, it gives the driver's clock
    wall_ahead_ns: int  # the client's wall clock minus the driver's
    uncertainty_ns: int


class ClientEntry(Struct, frozen=True):
    client: int
    node: str
    pid: int
    planned: int | None = None  # its requests after the warm-up
    abandoned: int = 0  # those of them that were not sent, since a turn before had failed
    released: int = 0  # its sessions that were under way at the start
    lost: str | None = None  # why, if it did not report to the end
    clock_offset_ns: int = 0  # its wall clock minus the driver's, at the start
    clock_uncertainty_ns: int = 0  # how far its records may lie from the driver's clock
    clock_readings: list[ClockReading] = []
    clock_steps: int = 0
    waited_for_plan_ns: int = 0
    stalls: int = 0
    stalled_ns: int = 0
    longest_gap_ns: int = 0
    behind_ns: int = 0  # in busy periods of over 3 ms
    behind_cpu_ns: int = 0
    cpu_ns: int = 0
    cores: int | None = None  # of its machine
    transport: str = "python"


class ServerEntry(Struct, frozen=True):
    node: str
    url: str
    devices: str | None
    command: list[str]
    role: str | None = None  # prefill or decode
    gpus: int | None = None  # over all its nodes
    ranks: list["ServerEntry"] = []  # those after the first


class EventEntry(Struct, frozen=True):
    action: str
    at_ns: int  # when it really happened
    replica: int | None = None
    until_ns: int | None = None  # when a pause ended, or an added replica was ready
    error: str | None = None


class CanaryCounts(Struct, frozen=True):
    """Those answered while there was no load."""

    before: int = 0
    wrong_before: int = 0
    after: int = 0
    wrong_after: int = 0


class DatasetEntry(Struct, frozen=True):
    name: str | None
    kind: str
    model: str | None
    rows: int | None
    exact_lengths: bool
    shared_tokens: int | None  # of each prompt, by plan; None where we cannot know
    form: str | None = None  # how its rows were read, in words
    weights: str | None = None  # what the server listed behind the model's name
    digest: str | None = None  # of what was read from its file
    too_long: int | None = None  # how many of its requests `dataset.too_long` applied to
    salted: bool = False  # the salt stood before each of a file's prompts


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    run_id: str
    state: State = "running"
    state_detail: str | None = None
    stop_reason: StopReason | None = None
    scenario: Scenario  # with its secrets masked
    versions: dict[str, str] = {}
    engine: str | None = None  # as the server named itself
    simulated: bool = False
    predicted: bool = False  # the twin took its load
    twin: Twin | None = None  # that twin.path named
    transport: str = "python"  # "compiled" if every client's was
    start_ns: int = 0
    stop_ns: int | None = None  # when a timed run's sending was to end
    halted_ns: int | None = None  # when it was ended early
    load: str = ""  # in words
    closed_loop: bool = False
    stages: list[Stage] = []  # the load asked for, if it changed; none for a steady one
    steady: bool = True
    start: Start = Start()
    offered_per_s: float | None = None
    requests_by_stage: dict[int, int] = {}  # as an open loop planned them
    planned_conversations: int | None = None
    records: int | None = None  # how many the shards should hold, known once the run has ended
    shards: dict[str, int] = {}  # their names and CRC-32s, likewise
    batch_checksums: bool = True  # each batch of records in a shard has a CRC-32 of its own
    request: dict[str, Any] = {}  # the fields really sent, besides the prompt and its length
    tokenizer: str | None = None
    datasets: list[DatasetEntry] = []
    least_prompt_tokens: dict[int, int] = {}  # of the first long prompts, by request index
    clients: list[ClientEntry] = []
    servers: list[ServerEntry] = []
    served_files: dict[str, str] = {}  # digests of their weights and templates
    router: ServerEntry | None = None
    events: list[EventEntry] = []
    idle_canaries: CanaryCounts | None = None
    gpus: int | None = None
    findings: list[Finding] = []  # those that the records cannot show

    @property
    def window_s(self) -> tuple[float, float]:
        """Seconds from the start to the warm-up's end, and to the end of sending if it is timed."""
        until_ns = min(self.stop_ns, self.halted_ns or math.inf) if self.stop_ns else math.inf
        return self.scenario.load.warmup + self.start.warmup_s, (until_ns - self.start_ns) / 1e9


def read_manifest(folder: Folder) -> Manifest:
    if not folder.has(MANIFEST):
        raise InputError(f"{folder} is not a run folder: it has no {MANIFEST}.")
    return read_upgraded(folder, MANIFEST, Manifest)
