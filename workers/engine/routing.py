"""How a router chooses among the replicas that are alive."""

from collections.abc import Callable, Sequence
from hashlib import blake2b

from workers.engine.replica import Replica

# Each is given the replicas, starting from the one whose turn it is, which wins a tie; then the
# request's session, and the hashes of its prompt's blocks.
Routing = Callable[[list[Replica], str | None, Sequence[int]], Replica]
_SPARE_JOBS = 8


def _round_robin(replicas: list[Replica], session: str | None, hashes: Sequence[int]) -> Replica:
    return replicas[0]


def _least_busy(replicas: list[Replica], session: str | None, hashes: Sequence[int]) -> Replica:
    return min(replicas, key=lambda replica: replica.load)


def _session(replicas: list[Replica], session: str | None, hashes: Sequence[int]) -> Replica:
    """Rendezvous hashing: when a replica comes or goes, only its own sessions move."""
    if session is None:
        return replicas[0]
    return max(replicas, key=lambda each: blake2b(f"{each.number}/{session}".encode()).digest())


def _prefix(replicas: list[Replica], session: str | None, hashes: Sequence[int]) -> Replica:
    """Far busier replicas are left out, or a common system prompt would send everything to one."""
    most = 2 * min(replica.load for replica in replicas) + _SPARE_JOBS
    able = (replica for replica in replicas if replica.load <= most)
    return max(able, key=lambda replica: (replica.engine.kv.hits(hashes), -replica.load))


ROUTINGS: dict[str, Routing] = {
    "round_robin": _round_robin,
    "least_busy": _least_busy,
    "session": _session,
    "prefix": _prefix,
}
BLIND_ROUTINGS = ("round_robin", "least_busy")  # to what the caches hold
