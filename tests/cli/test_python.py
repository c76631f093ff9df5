"""The Python API, in a real Jupyter kernel."""

import json
import textwrap

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.programs import ENV

CELLS = [
    """
    import asyncio, json, pandas as pd, ray, tokenstorm
    asyncio.get_running_loop()
    connection = tokenstorm.connect()
    job = ray.get_runtime_context().get_job_id()
    scenario = {"target": {"url": URL}, "load": {"concurrency": 2}, "dataset": {"output_tokens": 3}}
    result = tokenstorm.run(scenario, prompts=pd.DataFrame({"question": [f"Row {n}?" for n in range(8)]}))
    result
    """,
    """
    swept = tokenstorm.sweep(scenario, "sweep.grid.load.concurrency=[1, 2]", prompts=["a b"] * 6)
    found = tokenstorm.search(scenario, "slo.ttft_ms=9000", "search={over: concurrency, max: 2, budget: 9}",
                              "load.requests=6")
    same = tokenstorm.compare(result, result)
    json.dumps({
        "ttfts": list(result.table["ttft_ms"]),
        "p50": result.metrics["latency_ms.ttft.p50"],
        "numbers": {type(value).__name__ for value in result.metrics.values()} == {"float"},
        "charts": list({type(chart).__name__ for chart in result.charts.values()}),
        "kinds": [each.kind for each in (result, swept, found, same)],
        "points": [len(swept.table), len(swept.points), len(swept.records)],
        "worse": "worse" in set(same.table["verdict"]),
        "one_ray": job == ray.get_runtime_context().get_job_id(),
    })
    """,
    "connection.close(); ray.is_initialized()",
]


@pytest.mark.slow
def test_a_notebook(serve, tmp_path):
    server, shown = serve(), []
    manager, kernel = start_new_kernel(cwd=str(tmp_path), env=ENV)

    def keep(message):
        if message["msg_type"] == "execute_result":
            shown.append(message["content"]["data"])

    try:
        for cell in CELLS:
            code = textwrap.dedent(cell).replace("URL", repr(server.url))
            reply = kernel.execute_interactive(code, timeout=200, output_hook=keep)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()
    assert ("TTFT" in shown[0]["text/html"], shown[2]["text/plain"]) == (True, "False")
    told = json.loads(shown[1]["text/plain"][1:-1])
    assert {e.prompt for e in server.seen} >= {f"Row {n}?" for n in range(8)}
    ttfts = sorted(told.pop("ttfts"))
    assert (len(ttfts), ttfts[0] >= 20) == (8, True)
    assert told.pop("p50") == pytest.approx((ttfts[3] + ttfts[4]) / 2, abs=0.01)
    assert told == {
        "numbers": True,
        "charts": ["Figure"],
        "kinds": ["run", "sweep", "search", "comparison"],
        "points": [2, 2, 12],
        "worse": False,
        "one_ray": True,
    }
