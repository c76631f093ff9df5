"""manifest.json: all that the reducer must know of a run besides its records."""

import math
from typing import Any, Literal

from msgspec import Struct

from orchestrator.errors import InputError
from orchestrator.storage import Folder
from workers.orders import Stage

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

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
    lost: str | None = None  # why, if it did not report to the end
    clock_offset_ns: int = 0  # its wall clock minus the driver's, at the start
    clock_uncertainty_ns: int = 0  # how far its records may lie from the driver's clock
    clock_readings: list[ClockReading] = []
    clock_steps: int = 0
    starved_ns: int = 0
    stalls: int = 0
    stalled_ns: int = 0
    longest_gap_ns: int = 0
    cpu_ns: int = 0


class ServerEntry(Struct):
    node: str
    url: str
    devices: str | None
    command: list[str]


class DatasetEntry(Struct):
    name: str | None
    kind: str
    model: str | None
    rows: int | None
    exact_lengths: bool
    shared_tokens: int | None  # of each prompt, by plan; None where we cannot know


class Manifest(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    run_id: str
    state: State = "running"
    state_detail: str | None = None
    scenario: dict[str, Any]
    versions: dict[str, str] = {}
    simulated: bool = False
    start_ns: int = 0
    stop_ns: int | None = None  # when a timed run's sending was to end
    halted_ns: int | None = None  # when it was ended early
    load: str = ""  # in words
    closed_loop: bool = False
    stages: list[Stage] = []  # the load asked for, if it changed; none for a steady one
    steady: bool = True
    offered_per_s: float | None = None
    planned_conversations: int | None = None
    records: int | None = None  # how many the shards should hold, known once the run has ended
    request: dict[str, Any] = {}  # the fields really sent, besides the prompt and its length
    tokenizer: str | None = None
    datasets: list[DatasetEntry] = []
    clients: list[ClientEntry] = []
    servers: list[ServerEntry] = []
    gpus: int | None = None
    warnings: list[str] = []

    @property
    def window_s(self) -> tuple[float, float]:
        """Seconds from the start to the warm-up's end, and to the end of sending if it is timed."""
        until_ns = min(self.stop_ns, self.halted_ns or math.inf) if self.stop_ns else math.inf
        return self.scenario["load"]["warmup"], (until_ns - self.start_ns) / 1e9


def read_manifest(folder: Folder) -> Manifest:
    if not folder.has(MANIFEST):
        raise InputError(f"{folder} is not a run folder: it has no {MANIFEST}.")
    check_version(folder, folder.read_json(MANIFEST, dict).get("format_version"))
    manifest: Manifest = folder.read_json(MANIFEST, Manifest)
    return manifest


def check_version(folder: Folder, version: object) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}; upgrade tokenstorm to read it.")
