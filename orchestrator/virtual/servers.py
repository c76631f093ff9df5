"""The simulated servers of a scenario, each woken by the virtual loop when it has news."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.json import encode
from msgspec.structs import replace
from yarl import URL

from orchestrator.errors import InputError
from orchestrator.scenario.flags import of_pool
from orchestrator.scenario.schema import Scenario
from orchestrator.store.folder import Folder
from orchestrator.store.twin import Twin, settings_of
from orchestrator.virtual.clock import VirtualLoop
from workers.engine.response import OnNews, Response
from workers.engine.routing import ROUTINGS
from workers.engine.service import Service
from workers.engine.settings import Settings, settings_from
from workers.model.target import Target
from workers.serving.gpus import GpuSample
from workers.transport.fetch import HttpRequest, HttpResponse

ROUTER_URL = "http://router.invalid"


def replica_url(number: int) -> str:
    return f"http://replica-{number}.invalid"


class RunningService:
    """A service on the loop's time."""

    def __init__(self, loop: VirtualLoop, service: Service) -> None:
        self.loop, self.service = loop, service
        self._wake_ns: int | None = None

    def submit(
        self, path: str, headers: Mapping[str, str], body: bytes, on_news: OnNews
    ) -> Response:
        response = self.service.submit(path, headers, body, self.loop.now_ns, on_news)
        self.plan_waking()
        return response

    def plan_waking(self) -> None:
        """Called after every change to the service."""
        news_ns = self.service.next_news_ns
        if news_ns is not None and (self._wake_ns is None or news_ns < self._wake_ns):
            self._wake_ns = news_ns
            self.loop.at(news_ns, self._wake)

    def _wake(self) -> None:
        if self._wake_ns is not None and self._wake_ns <= self.loop.now_ns:
            self._wake_ns = None
            self.service.advance(self.loop.now_ns)
            self.plan_waking()


class _Place(NamedTuple):
    site: RunningService
    replica: int | None  # within its service; None for all of it


class VirtualServers:
    """The flags are the simulator's. With a router, the replicas are those of one service."""

    def __init__(
        self,
        loop: VirtualLoop,
        scenario: Scenario,
        new_service: Callable[[Settings], Service],
        twin: Twin | None = None,
    ) -> None:
        serve = scenario.serve
        settings = settings_of(twin, scenario.twin) if twin else _settings(scenario)
        self.keys, self.node_ids, self.changed = serve, set[str](), False
        if serve.routed or twin:
            replicas = settings.replicas if twin else serve.replicas
            router = RunningService(loop, new_service(replace(settings, replicas=replicas)))
            self._places = {ROUTER_URL: _Place(router, None)}
            self._places |= {replica_url(n): _Place(router, n) for n in range(replicas)}
        else:
            each = (replace(settings, seed=settings.seed + n) for n in range(serve.replicas))
            sites = (RunningService(loop, new_service(own)) for own in each)
            self._places = {replica_url(n): _Place(site, None) for n, site in enumerate(sites)}

    def site_at(self, url: str) -> RunningService:
        return self._places[str(URL(url).origin())].site

    def fetch(self, _: Target, calls: Sequence[HttpRequest], __: float) -> list[HttpResponse]:
        return list(map(self._answer, calls))

    def gpu_samples(self) -> list[GpuSample]:
        return []

    def death(self, wait_s: float = 0) -> str | None:
        """A simulated death shows only as a hosted server's would: in the requests."""
        return None

    def signal(self, number: int, name: str) -> None:
        self.changed |= name == "SIGKILL"
        site, replica = self._places[replica_url(number)]
        service = site.service
        act = {"SIGSTOP": service.pause, "SIGCONT": service.resume, "SIGKILL": service.kill}[name]
        act(site.loop.now_ns, replica)
        site.plan_waking()

    def add(self, number: int) -> None:
        """It is up at once. `--cold-s` makes it slow at first."""
        self.changed = True
        if place := self._places.get(url := replica_url(number)):
            place.site.service.start(place.site.loop.now_ns, place.replica)
        else:
            router = self._places[ROUTER_URL].site
            self._places[url] = _Place(router, router.service.add_replica())

    def save_logs(self, folder: Folder) -> None:
        """They have none."""

    def _answer(self, call: HttpRequest) -> HttpResponse:
        url = URL(call.url)
        if (place := self._places.get(str(url.origin()))) is None:
            return HttpResponse(None)
        (site, replica), service = place, place.site.service
        service.advance(site.loop.now_ns)
        if not (service.alive if replica is None else service.replicas[replica].alive):
            return HttpResponse(None)
        if url.path == "/metrics":
            return HttpResponse(200, service.metrics(replica).encode())
        response = site.submit(url.path, {}, encode(call.body), lambda _: None)
        return HttpResponse(response.status, b"".join(response.take().events))


def _settings(scenario: Scenario) -> Settings:
    serve = scenario.serve
    if serve.engine != "simulator" or serve.split or scenario.telemetry.profile:
        raise InputError(
            "a run in virtual time needs serve.engine=simulator, without serve.prefill, "
            "serve.decode or telemetry.profile."
        )
    try:
        settings = settings_from(of_pool(serve, None).args)
    except ValueError as error:
        raise InputError(f"the simulator refuses its flags: {error}.") from None
    if (policy := serve.router.policy or settings.routing) not in ROUTINGS:
        raise InputError(f"in virtual time, serve.router.policy is one of {', '.join(ROUTINGS)}.")
    return replace(settings, routing=policy)
