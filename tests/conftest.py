import os
import shutil
import socket
from contextlib import ExitStack, closing
from importlib.resources import files
from itertools import count

import pytest
from hypothesis import HealthCheck, settings

from orchestrator.cluster.connect import connected
from orchestrator.reports.publish import publish
from orchestrator.results import of_run
from orchestrator.run.execute import execute
from orchestrator.run.resources import Resources
from orchestrator.scenario.read import build, read_settings
from orchestrator.store.folder import Folder
from orchestrator.virtual.world import VirtualWorld
from tests.support.programs import (
    CACHE,
    cut_short,
    free_port,
    get,
    need,
    program,
    started,
    wait_for,
)
from tests.support.server import Server
from tests.support.transports import transport  # noqa: F401
from tests.support.virtual import run_in, without_page

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ |= {"HF_HUB_OFFLINE": "1", "AWS_EC2_METADATA_DISABLED": "true"}
os.environ.pop("OPENAI_API_KEY", None)
os.environ.pop("ANTHROPIC_API_KEY", None)


def shares_ray(item):
    return bool({"resources", "llama"} & set(item.fixturenames))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `scripts/test`, the tests that share one Ray have one process, and come first."""
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.cluster)
            item.add_marker(pytest.mark.xdist_group("cluster"))
        elif shares_ray(item):
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture(autouse=True)
def no_socket_where_none_is_needed(request, monkeypatch):
    """Ray cannot start without one either."""
    if request.path.parent.name in ("judge", "reducer", "reports", "steps", "store", "study"):
        monkeypatch.setattr(
            socket.socket, "__init__", lambda *_, **__: pytest.fail("it opened a socket")
        )


@pytest.fixture(scope="session")
def resources():
    """One Ray, and clients that last from test to test."""
    with connected(), Resources() as shared:
        yield shared


@pytest.fixture
def run(resources, tmp_path):
    """Runs `key=value` settings over short defaults in real time, and returns the `Result`."""
    serials = count()

    def run(target, *overrides, page=False, stop_rule=None):
        urls = [target.url] if isinstance(target, Server) else target
        given = {"target": {"url": urls}} if urls else {}
        if not any(
            word.startswith(("dataset.path", "dataset.mix", "dataset.source")) for word in overrides
        ):
            given["dataset"] = {"input_tokens": 16, "output_tokens": 4}
        scenario = build(read_settings(given, ["cluster.clients=1", *overrides]))
        folder = Folder.at(scenario.output.dir or str(tmp_path / f"run-{next(serials)}"))
        conclude = publish if page else without_page
        return of_run(execute(resources, scenario, folder, conclude, stop_rule), folder)

    return run


@pytest.fixture
def run_virtual(tmp_path):
    """The same in virtual time, against a `Scripted` server, or with None against the engine."""
    serials = count()

    def run(server, *overrides):
        world = VirtualWorld(server.new_service) if server else VirtualWorld()
        with closing(world):
            return run_in(world, tmp_path / f"virtual-{next(serials)}", *overrides)

    return run


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def serve(*arguments, **options):
            server = Server(*arguments, **options)
            stack.callback(server.close)
            return server

        yield serve


@pytest.fixture(scope="session")
def tekken(tmp_path_factory):
    """A folder with Mistral-Nemo's tokenizer, which mistral-common ships."""
    folder = tmp_path_factory.mktemp("tekken")
    shutil.copy(str(files("mistral_common") / "data/tekken_240911.json"), folder / "tekken.json")
    return folder


@pytest.fixture(scope="session")
def smol():
    """A folder with SmolLM2's tokenizer, and its weights as model.gguf."""
    need((CACHE / "smol/model.gguf").exists(), "the test model (run scripts/fetch-test-servers)")
    return CACHE / "smol"


@pytest.fixture(scope="session")
def two_layers(smol, tmp_path_factory):
    return cut_short(smol / "model.gguf", tmp_path_factory.mktemp("cut"))


@pytest.fixture(scope="session")
def llama(two_layers):
    """The URL of a real llama.cpp server."""
    port = free_port()
    options = f"--alias smol --host 127.0.0.1 --port {port} -c 8192 -np 4 -t 1 --metrics --offline"
    with started([program("llama-server"), "-m", two_layers, *options.split()]):
        wait_for(lambda: get(f"http://127.0.0.1:{port}/health"))
        yield f"http://127.0.0.1:{port}"
