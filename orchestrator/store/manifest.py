"""manifest.json: all that the reducer must know of a run besides its records."""

import math
import re
from functools import reduce
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from orchestrator.errors import InputError
from orchestrator.findings import Finding
from orchestrator.scenario.read import all_keys
from orchestrator.scenario.schema import Scenario
from orchestrator.store.folder import Folder
from workers.model.assignment import Stage

FORMAT_VERSION = 2
MANIFEST, SUMMARY = "manifest.json", "summary.json"
REQUESTS, TELEMETRY = "requests.parquet", "telemetry.parquet"
SERIES = "series.json"  # marks the folder of a sweep or a search
_KEYS_SINCE_FORMAT_1 = re.compile(
    r"target\.(cert_file|key_file|length_field|min_tokens|session_header|max_context|reset_cache)"
    r"|dataset\.(encoding|source|subset|split|order|time_unit|turn_lengths|too_long|documents)"
    r"|dataset\.(agent|images|audio|filter\.where|fields\.(answer|session|hash_ids|image|audio))"
    r"|load\.(max_pause|retries|canaries)|search\.(budget|demand)|cluster\.transport|events"
    r"|serve\.(nodes|router|prefill|decode)|telemetry\.(profile|listen)"
)
T = TypeVar("T")

# A folder that still says "running" with no driver behind it is one whose driver was killed.
State = Literal["running", "complete", "interrupted", "cut_short", "target_died", "aborted"]


class ClockReading(Struct, frozen=True):
    at_ns: int
    offset_ns: int  # added to the client's monotonic clock, it gives the driver's clock
    wall_ahead_ns: int  # the client's wall clock minus the driver's
    uncertainty_ns: int


class ClientEntry(Struct):
    client: int
    node: str
    pid: int
    planned: int | None = None  # its requests after the warm-up
    abandoned: int = 0  # those of them that were not sent, since a turn before had failed
    lost: str | None = None  # why, if it did not report to the end
    clock_offset_ns: int = 0  # its wall clock minus the driver's, at the start
    clock_uncertainty_ns: int = 0  # how far its records may lie from the driver's clock
    clock_readings: list[ClockReading] = []
    clock_steps: int = 0
    starved_ns: int = 0
    stalls: int = 0
    stalled_ns: int = 0
    longest_gap_ns: int = 0
    behind_ns: int = 0  # in spells of over 3 ms
    behind_cpu_ns: int = 0
    cpu_ns: int = 0
    cores: int | None = None  # of its machine
    transport: str = "python"


class ServerEntry(Struct):
    node: str
    url: str
    devices: str | None
    command: list[str]
    role: str | None = None  # prefill or decode
    gpus: int | None = None  # over all its nodes
    ranks: list["ServerEntry"] = []  # those after the first


class EventEntry(Struct):
    action: str
    at_ns: int  # when it really happened
    replica: int | None = None
    until_ns: int | None = None  # when a pause ended, or an added replica was ready
    error: str | None = None


class CanaryCounts(Struct):
    """Those answered while there was no load."""

    before: int = 0
    wrong_before: int = 0
    after: int = 0
    wrong_after: int = 0


class DatasetEntry(Struct):
    name: str | None
    kind: str
    model: str | None
    rows: int | None
    exact_lengths: bool
    shared_tokens: int | None  # of each prompt, by plan; None where we cannot know
    form: str | None = None  # how its rows were read, in words


class Manifest(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    run_id: str
    state: State = "running"
    state_detail: str | None = None
    scenario: Scenario  # with its secrets masked
    versions: dict[str, str] = {}
    simulated: bool = False
    transport: str = "python"  # "compiled" if every client's was
    start_ns: int = 0
    stop_ns: int | None = None  # when a timed run's sending was to end
    halted_ns: int | None = None  # when it was ended early
    load: str = ""  # in words
    closed_loop: bool = False
    stages: list[Stage] = []  # the load asked for, if it changed; none for a steady one
    steady: bool = True
    offered_per_s: float | None = None
    requests_by_stage: dict[int, int] = {}  # as an open loop planned them
    planned_conversations: int | None = None
    records: int | None = None  # how many the shards should hold, known once the run has ended
    shards: dict[str, int] = {}  # their names and CRC-32s, likewise
    request: dict[str, Any] = {}  # the fields really sent, besides the prompt and its length
    tokenizer: str | None = None
    datasets: list[DatasetEntry] = []
    clients: list[ClientEntry] = []
    servers: list[ServerEntry] = []
    router: ServerEntry | None = None
    events: list[EventEntry] = []
    idle_canaries: CanaryCounts | None = None
    gpus: int | None = None
    findings: list[Finding] = []  # those that the records cannot show

    @property
    def window_s(self) -> tuple[float, float]:
        """Seconds from the start to the warm-up's end, and to the end of sending if it is timed."""
        until_ns = min(self.stop_ns, self.halted_ns or math.inf) if self.stop_ns else math.inf
        return self.scenario.load.warmup, (until_ns - self.start_ns) / 1e9


def read_manifest(folder: Folder) -> Manifest:
    if not folder.has(MANIFEST):
        raise InputError(f"{folder} is not a run folder: it has no {MANIFEST}.")
    manifest = read_typed(folder, MANIFEST, Manifest)
    if manifest.format_version == 1:
        warnings = folder.read_json(MANIFEST).get("warnings") or []
        manifest.findings += [Finding("setup", str(warning)) for warning in warnings]
    return manifest


def read_typed(folder: Folder, name: str, shape: type[T]) -> T:
    """A file that holds a scenario. Defaults stand in only for keys added since it was written."""
    given = folder.read_json(name, dict)
    if isinstance(version := given.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}; upgrade tokenstorm to read it.")
    try:
        read = msgspec.convert(given, shape, str_keys=True)
        for key in all_keys():
            *sections, last = key.split(".")
            section = reduce(lambda outer, inner: outer.get(inner, {}), sections, given["scenario"])
            if last not in section and not _KEYS_SINCE_FORMAT_1.match(key):
                raise msgspec.ValidationError(f"it has no scenario.{key}")
    except msgspec.ValidationError as error:
        raise InputError(f"{name} in {folder} is damaged: {error}.") from None
    return read
