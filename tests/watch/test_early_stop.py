"""A search ends a point that cannot pass. In virtual time."""

from orchestrator.results import opened
from orchestrator.scenario.read import build
from orchestrator.store.folder import Folder
from orchestrator.study.search import search
from orchestrator.virtual.world import VirtualWorld
from tests.support.virtual import runner, settings
from tests.support.virtual_server import SILENCE, Scripted


def test_a_point_that_cannot_pass_is_ended_early(tmp_path):
    server, folder = Scripted(lambda _: SILENCE), Folder.at(str(tmp_path))
    keys = "slo.ttft_ms=200", "search.min=50", "load={duration: 60, arrivals: constant}"
    found = search(runner(VirtualWorld(server.new_service)), build(settings(*keys)), folder)
    assert (found.capacity, found.high) == (None, 50)
    assert {point.summary["state"] for point in opened(folder).points} == {"cut_short"}
    assert len(server.load) < 600  # of 3,000
    assert all(request.hung_up_ns for request in server.load)
