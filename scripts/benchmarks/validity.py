"""Scores the verdict, valid or invalid, against what the referee saw."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import tokenstorm
from scripts.benchmarks.meter import TOKENSTORM
from scripts.benchmarks.options import Options
from scripts.benchmarks.referee import Referee, referee

SECONDS = 8
PERCENTS = (50, 90, 95, 99)
HOGS = (0, 1, 2, 6)
# The load, each answer's tokens, and the referee's TTFT and gap in ms.
LOADS = [
    *((f"load.rate={rate}", 128, 100, 20) for rate in (2, 20, 100, 200, 400, 800)),
    ("load.rate=20", 128, 30, 5),
    ("load.rate=1000", 1, 100, 20),
    *((f"load.concurrency={streams}", 64, 100, 20) for streams in (1, 16, 64, 256, 1024, 3000)),
    ("load.concurrency=32", 128, 30, 5),
    ("load.concurrency=64", 1, 20, 20),
]


def validity(options: Options) -> None:
    """the verdict against the truth, from light loads to past the limit and beside CPU hogs"""
    rows = []
    hog_counts, loads, seconds = options.size((HOGS, LOADS, SECONDS), quick=([0], LOADS[-1:], 1))
    for _, hogs, load in product(range(options.repeats), hog_counts, loads):
        rows.append({"load": load[0], "tokens": load[1], "gap": load[3], "hogs": hogs})
        rows[-1] |= _trial(hogs, seconds, *load)
        print(" ".join(f"{name}={value}" for name, value in rows[-1].items()), file=sys.stderr)
    runs = pd.DataFrame(rows)
    runs["right"] = (runs["wrong"] == "") & runs["load_right"] & runs["on_time"]
    runs["wrong but valid"] = runs["valid"] & ((runs["wrong"] != "") | ~runs["load_right"])
    runs["right and valid"] = runs["right"] & runs["valid"]
    runs["right but for lateness"] = (runs["wrong"] == "") & runs["load_right"] & ~runs["on_time"]
    runs["of those, valid"] = runs["right but for lateness"] & runs["valid"]
    columns = ["valid", "wrong but valid", "right", "right and valid"]
    columns += ["right but for lateness", "of those, valid", "beyond_doubt"]
    table = runs.assign(runs=1).groupby("hogs")[["runs", *columns]].sum()
    table.loc["all"] = table.sum()
    print(table.to_string())
    print(pd.crosstab(runs["hogs"], runs["cause"]).to_string())


@contextmanager
def _hogs(count: int) -> Iterator[None]:
    spin = [sys.executable, "-c", "import signal; signal.alarm(600)\nwhile True: pass"]
    hogs = [subprocess.Popen(spin) for _ in range(count)]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def _trial(
    hogs: int, seconds: int, load: str, tokens: int, ttft_ms: float, gap_ms: float
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with referee(folder, ttft_ms, gap_ms) as server, _hogs(hogs):
            settings = [f"target.url={server.url}", "target.check=false", load]
            settings += [f"dataset.output_tokens={tokens}", f"load.duration={seconds}"]
            command = [*TOKENSTORM, "run", *settings, f"output.dir={folder}/run"]
            subprocess.run(command, capture_output=True, timeout=500)
        return score(tokenstorm.load(folder / "run"), server, seconds)


def score(result: tokenstorm.Result, server: Referee, seconds: int = SECONDS) -> dict[str, Any]:
    """What was off by both 5% and 2 ms, and whether the server got the load that was asked for."""
    summary = result.summary
    both = result.records[["request_id", "due_ns", "status"]].merge(server.truth, on="request_id")
    ok = both[both["status"] == "ok"]
    truths = {
        "ttft": ok["ttft_ms"],
        "e2e": (ok["last_ns"] - ok["arrived_ns"]) / 1e6,
        "tpot": ((ok["last_ns"] - ok["first_ns"]) / 1e6 / (ok["tokens"] - 1)).dropna(),
    }
    wrong, beyond_doubt = [], False
    for metric, percent in product([*truths, "itl"], PERCENTS):
        if (figure := summary["latency_ms"][metric][f"p{percent}"]) is None:
            continue
        gap_ms = server.gaps_ms[f"itl_p{percent}_ms"]
        truth = gap_ms if metric == "itl" else np.percentile(truths[metric], percent)
        if (error := abs(figure - truth)) > max(2, 0.05 * truth):
            wrong.append(f"{metric}.p{percent}:{figure - truth:+.1f}")
        beyond_doubt |= error > summary["doubt_ms"][metric][f"p{percent}"] + max(2, 0.05 * truth)

    stop_ns = summary["start_ns"] + seconds * 10**9
    late_ms = (both["arrived_ns"] - both["due_ns"]).quantile(0.99) / 1e6
    if streams := summary["streams"]["asked"]:
        open_ns = both["last_ns"].clip(upper=stop_ns) - both["arrived_ns"].clip(upper=stop_ns)
        got, on_time = open_ns.sum() / (seconds * 1e9) / streams, True
    else:
        got = (both["arrived_ns"] < stop_ns).sum() / summary["requests"]["planned"]
        from_due_ms = np.percentile((ok["first_ns"] - ok["due_ns"]).astype(float) / 1e6, PERCENTS)
        true_ms = np.percentile(ok["ttft_ms"], PERCENTS)
        on_time = bool((from_due_ms - true_ms <= np.maximum(5, 0.05 * true_ms)).all())
    causes = [
        finding["code"] for finding in summary["findings"] if finding["severity"] == "invalid"
    ]
    return {
        "valid": summary["validity"]["valid"],
        "wrong": ",".join(wrong),
        "load_right": bool(got >= 0.95),
        "on_time": on_time,
        "beyond_doubt": bool(beyond_doubt),
        "got": round(float(got), 3),
        "late_p99_ms": round(float(late_ms), 1),
        "cause": next(iter(causes), "valid"),
        "why": " ".join(summary["validity"]["reasons"])[:230],
    }
