"""Every function that the figures and charts send to a worker must survive the journey."""

import json
from contextlib import nullcontext

from orchestrator.reports import publish
from orchestrator.store.folder import Folder
from tests.support.pools import Elsewhere, divide_finely, pool_of
from tests.support.virtual import even


def test_a_run_with_many_features_has_the_same_files_from_workers(run_virtual, monkeypatch):
    mix = {"chat": {"rate": 8, "turns": 2, "slo": {"ttft_ms": 50}}, "first": {}, "second": {}}
    result = run_virtual(
        None,
        f"dataset={json.dumps({'input_tokens': 16, 'output_tokens': 8, 'mix': mix})}",
        "dataset.chains.both={steps: [first, second], rate: 4, slo: {session_ms: 300}}",
        "load={duration: 10, warmup: 1}",
        "events=[{at: 5, action: pause, replica: 0, duration: 1}]",
        even(10, max_batch=2),
    )
    divide_finely(monkeypatch, 128)
    folder, pool, made = Folder.at(result.dir), pool_of(Elsewhere(), Elsewhere()), []
    for each in (pool_of(), pool):
        monkeypatch.setattr(publish, "pool_for", lambda _, each=each: nullcontext(each))
        summary = publish.publish(folder)
        made.append((summary, folder.read("report.html")))
    assert made[0] == made[1]
    assert (summary.chains and summary.events and summary.diagnosis.causes) and not pool.local
