"""How many replicas a load takes, as capacity.json has it, and in words."""

from msgspec import Struct

from orchestrator.console import counted, percent

UNITS = {"rate": "requests/s", "concurrency": "streams", "scale": "times the recorded traffic"}


class FleetCapacity(Struct, frozen=True):
    """What each replica takes, among so many."""

    replicas: int
    simulated: int  # of those
    each: float
    low: float
    high: float


class Hour(Struct, frozen=True):
    requests_per_s: float  # at its peak
    replicas: int  # with the spares
    at_most: int  # within the twin's error


class Sizing(Struct, frozen=True, kw_only=True):
    over: str  # what the load is of
    load: float
    needed: int  # without the spares
    spare: int
    routing: str
    fleets: list[FleetCapacity]
    gpus_each: int | None = None
    price_each: float | None = None  # of a replica for an hour
    hours: list[Hour] = []

    @property
    def replicas(self) -> int:
        return self.needed + self.spare

    @property
    def load_words(self) -> str:
        return f"{self.load:,g} {UNITS[self.over]}" + " at the peak" * bool(self.hours)

    @property
    def nearest(self) -> FleetCapacity:
        return min(self.fleets, key=lambda fleet: abs(fleet.replicas - self.needed))

    def order_words(self, replicas: int) -> str:
        text = counted(replicas, "replica")
        if self.gpus_each:
            text += f", or {counted(self.gpus_each * replicas, 'GPU')}"
        return text + (f", at {self.price_each * replicas:,.2f} an hour" if self.price_each else "")

    @property
    def day_words(self) -> str | None:
        if not self.hours:
            return None
        counts, fixed = [hour.replicas for hour in self.hours], len(self.hours) * self.replicas
        price, saved = self.price_each, percent(round(1 - sum(counts) / fixed, 2))
        whole, scaled = (
            f"{price * each:,.2f}" if price else f"{each:,} replica-hours"
            for each in (fixed, sum(counts))
        )
        return (
            f"A day costs {whole} with all of them, and {scaled} if scaled by the hour between "
            f"{min(counts):,} and {max(counts):,}, which saves {saved}."
        )

    @property
    def scaling_words(self) -> str | None:
        if (fleet := self.nearest).simulated == fleet.replicas:
            return None
        return (
            f"The fleet was scaled down: {fleet.simulated} of {counted(fleet.replicas, 'replica')} were "
            "simulated, with their share of the load and the cache hits of the whole fleet."
        )
