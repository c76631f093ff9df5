"""What every form of row is read into: a session, or one call that is part of one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from workers.model.session import Step


@dataclass
class Entry:
    steps: list[Step]
    replies: list[str | None] = field(default_factory=list)  # recorded; they give output lengths
    timestamp_s: float | None = None
    recorded_session: bool = False  # and not just a chat's text

    def __post_init__(self) -> None:
        self.replies = self.replies or [None] * len(self.steps)


class RecordedCall(Struct):
    """One request of a session whose other requests are in other rows."""

    session: str
    step: Step
    # How its prompt stands to the call before. "alone": it is whole. "live": it follows the history
    # and the server's answer. "prefix": its first `prefix_tokens` are earlier context. "grown": only
    # its length is known. "beside": it is whole, and may overlap with others in time.
    history: Literal["alone", "live", "prefix", "grown", "beside"]
    start_s: float | None = None
    end_s: float | None = None
    pause_s: float | None = None  # before it
    rest_s: float | None = None  # after it
    order: float | None = None
    prefix_tokens: int = 0
    reply: str | None = None


Found = Iterable[Entry | RecordedCall | None]  # None is a row that stands for no request
