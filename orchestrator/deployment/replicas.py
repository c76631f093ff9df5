"""All that a run needs of servers that we started, whether they are processes or simulated."""

from typing import Protocol

from orchestrator.store.folder import Folder
from workers.serving.gpus import GpuSample


class Replicas(Protocol):
    @property
    def node_ids(self) -> set[str]: ...

    def gpu_samples(self) -> list[GpuSample]: ...

    def death(self, wait_s: float = 0) -> str | None:
        """How a server ended that we did not end."""

    def signal(self, number: int, name: str) -> None:
        """`name` is SIGSTOP, SIGCONT or SIGKILL."""

    def add(self, number: int) -> None:
        """Start a replica that was killed or held in reserve. It returns once that is healthy."""

    def save_logs(self, folder: Folder) -> None: ...
