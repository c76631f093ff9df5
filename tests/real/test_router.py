"""Real vllm-router before real llama.cpp replicas, watched by a referee that shares no code with us."""

import json
import threading
import time
import urllib.request
from pathlib import Path

import pytest

from tests.support.programs import program, wait_for

LIMIT_S = 1.5


class Referee(threading.Thread):
    """Asks the router for one token, every 0.2 s. Its log has when each failed or slow answer ended."""

    def __init__(self, folder):
        super().__init__(daemon=True)
        self.manifest, self.troubles, self.over = folder / "manifest.json", [], threading.Event()
        self.start()

    def run(self):
        wait_for(lambda: list(self.manifest.parent.glob("shards/*")), 200)
        url = json.loads(self.manifest.read_text())["router"]["url"]
        while not self.over.wait(0.2):
            threading.Thread(target=self.ask, args=[url], daemon=True).start()

    def ask(self, url):
        body = json.dumps({"model": "model.gguf", "prompt": "1", "max_tokens": 1}).encode()
        asking = urllib.request.Request(
            f"{url}/v1/completions", body, {"Content-Type": "application/json"}
        )
        began = time.time()
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                asking, timeout=20
            ).read()
        except OSError:
            self.troubles.append(("failed", time.time()))
        if time.time() - began > LIMIT_S:
            self.troubles.append(("slow", time.time()))


@pytest.mark.slow
def test_recovery_from_a_pause_and_a_kill_is_what_a_referee_saw(two_layers, run, tmp_path):
    serve = {
        "engine": "llamacpp",
        "model": str(two_layers),
        "venv": str(Path(program("llama-server")).parents[1]),
        "args": ["-t", "1", "-c", "2048", "-np", "16", "--temp", "0"],
        "replicas": 2,
        "router": {
            "args": ["--health-check-interval-secs", "1", "--health-failure-threshold", "4"]
        },
    }
    (tmp_path / "one.txt").write_text("1")
    referee = Referee(tmp_path / "run")
    result = run(
        None,
        f"serve={json.dumps(serve)}",
        "target.api=completions",
        "dataset.output_tokens=1",
        f"dataset.path={tmp_path}/one.txt",
        # Round robin then takes both us and the referee to each replica at least every 0.6 s.
        "load={rate: 8, arrivals: constant, duration: 30}",
        f"slo.e2e_ms={LIMIT_S * 1000}",
        "events=[{at: 4, action: pause, replica: 0, duration: 3}, {at: 18, action: kill, replica: 1}]",
        f"output.dir={tmp_path}/run",
    )
    referee.over.set()
    pause, kill = result.summary["events"]
    assert (result.summary["state"], pause["missed"] > 0, kill["failed"] > 0) == (
        "complete",
        True,
        True,
    )
    seen_s = [at - result.summary["start_ns"] / 1e9 for _, at in referee.troubles]
    for event, until_s in ((pause, kill["at_s"]), (kill, 30)):
        truth_s = max(at_s for at_s in seen_s if at_s < until_s) - event["at_s"]
        print(
            f"{event['action']}: back after {event['recovered_after_s']} s; the referee {truth_s:.2f} s"
        )
        assert event["recovered_after_s"] == pytest.approx(truth_s, abs=1)
