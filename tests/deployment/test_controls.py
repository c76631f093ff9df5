"""The engines' own controls: emptying the cache, and the profiler."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from orchestrator.errors import TargetError
from orchestrator.run.events import Events
from orchestrator.scenario.read import build
from orchestrator.virtual.world import VirtualWorld
from tests.support.folders import codes
from tests.support.plans import plan_of
from tests.support.virtual import settings


def test_the_cache_is_emptied_before_the_load_and_the_profiler_is_started_and_stopped(serve, run):
    def route(name):
        return lambda _: calls.append((name, len(server.load))) or {}

    calls, names = [], ["flush_cache", "start_profile", "stop_profile"]
    server = serve(routes={f"/{name}": route(name) for name in names})
    keys = "target.reset_cache=true", "telemetry.profile=true", "load={rate: 20, duration: 0.5}"
    assert "profiled" in codes(run(server, *keys).summary)
    assert ([name for name, _ in calls], calls[0][1]) == (names, 0)
    with pytest.raises(TargetError, match="VLLM_SERVER_DEV_MODE"):
        run(serve(), "target.reset_cache=true")


def test_the_profiler_runs_from_the_end_of_the_warm_up_to_the_end_of_the_load(monkeypatch):
    def profile(_, route):
        calls.append((route, (world.clock.now_ns() - start_ns) / 1e9))

    monkeypatch.setattr("orchestrator.run.events.profile", profile)
    keys = "load={rate: 1, warmup: 2, duration: 5}", "telemetry.profile=true", "tokenizer.mode=none"
    facts = SimpleNamespace(
        scenario=build(settings(*keys)), plan=plan_of(*keys), replicas=None, admin=None
    )
    with closing(VirtualWorld()) as world:
        calls, start_ns = [], world.clock.now_ns()
        with closing(Events(world, facts, start_ns, print)):
            world.clock.sleep_until(start_ns + 60 * 10**9)
    assert calls == [("/start_profile", 2), ("/stop_profile", 7)]
