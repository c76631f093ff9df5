"""Reducers as real Ray actors."""

from contextlib import ExitStack

from orchestrator.cluster.actors import Actor, stored
from orchestrator.reducer import pool
from orchestrator.reducer.reduce import reduce_run
from orchestrator.reducer.worker import Worker
from tests.support.pools import divide_finely, varied_run


def test_the_work_of_killed_actors_is_done_again_with_the_same_result(
    resources, tmp_path, monkeypatch, capsys
):
    """One is killed with a task under way, and one once it holds sections and their percentiles."""
    divide_finely(monkeypatch)
    monkeypatch.setattr(pool, "_LARGE_BYTES", 1500)
    expected = reduce_run(folder := varied_run(tmp_path))[1]
    actors = [Actor(Worker, num_cpus=0, max_concurrency=4) for _ in range(3)]
    calls_left, call = {(actors[0], "digest"): 2, (actors[1], "apply"): 100}, Actor.call

    def call_or_kill(actor, method, *arguments):
        pending = call(actor, method, *arguments)
        if (actor, method) in calls_left:
            calls_left[actor, method] -= 1
            if not calls_left[actor, method]:
                actor.kill()
        return pending

    monkeypatch.setattr(Actor, "call", call_or_kill)
    workers = pool.Pool([pool.Member(each, f"node-{n}") for n, each in enumerate(actors)], stored)
    with ExitStack() as stack:
        for actor in actors:
            stack.callback(actor.kill)
        assert reduce_run(folder, pool=workers)[1] == expected
    assert [member.node for member in workers.members] == ["node-2"]
    assert "A reducer on node-1 died" in capsys.readouterr().err
