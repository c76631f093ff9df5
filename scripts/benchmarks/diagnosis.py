"""How often a diagnosis is right, on planted causes and on a real server, and the time that it takes."""

import json
import re
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from orchestrator.reducer.explanation import explanation_of
from orchestrator.reducer.reduce import reduce_run
from scripts.benchmarks import llama
from scripts.benchmarks.meter import TOKENSTORM
from scripts.benchmarks.options import Options
from tests.support.cases.case import single_requests
from tests.support.cases.deployment import Deployment, records_of
from tests.support.cases.long_run import Traffic
from tests.support.cases.planted import FAULTS, planted
from tests.support.folders import write_run

_COUNTS = dict.fromkeys(FAULTS, 30) | {"healthy": 200, "two": 50}


class Diagnosed(NamedTuple):
    kind: str
    planted: tuple[str, ...]
    named: list[str]
    named_with_no_slo: list[str]
    blurs: list[str]

    @property
    def right(self) -> bool:
        if self.kind == "two":
            return set(self.planted) <= set(self.named)
        return tuple(self.named[:1]) == self.planted

    @property
    def wrong(self) -> bool:
        return bool(self.named) and self.named[0] not in (*self.planted, "unknown")


def diagnosed(kind: str, seed: int) -> Diagnosed:
    case = planted(kind, seed)

    def named(*, slo: bool) -> list[str]:
        return [cause.code for cause in case.summary(slo=slo).diagnosis.causes]

    unjudged = named(slo=False) if kind == "healthy" else []
    return Diagnosed(kind, case.codes, named(slo=True), unjudged, case.blurs)


def diagnosis(options: Options) -> None:
    """Causes that are planted in drawn deployments, in virtual time and with no metrics."""
    counts = options.size(_COUNTS, quick={"clients": 1, "healthy": 1})
    wanted = [
        (kind, options.first_seed + n) for kind, count in counts.items() for n in range(count)
    ]
    with ProcessPoolExecutor(2) as pool:
        results = list(pool.map(diagnosed, *zip(*wanted, strict=True), chunksize=5))
    single = [each for each in results if each.kind in FAULTS]
    rows = {code: [each for each in single if each.kind == code] for code in FAULTS} | {
        "all": single
    }
    for blur in sorted({blur for each in single for blur in each.blurs}):
        rows[blur] = [each for each in single if blur in each.blurs]
    rows["two causes"] = [each for each in results if each.kind == "two"]
    for name, own in rows.items():
        right, wrong = sum(each.right for each in own), [e.named[0] for e in own if e.wrong]
        print(
            f"{name}: {right} of {len(own)} right, {len(wrong)} wrong",
            *wrong[:6] * (name in FAULTS),
        )
    healthy = [each for each in results if each.kind == "healthy"]
    print(
        f"healthy: of {len(healthy)}, {sum(bool(each.named) for each in healthy)} got a cause, and "
        f"{sum(bool(each.named_with_no_slo) for each in healthy)} with the SLO taken away"
    )


def remedies(options: Options) -> None:
    """Three faults of a real llama.cpp. Two are run again with the value that the remedy gives."""
    short = "input_tokens: {min: 8, max: 24}, output_tokens: {min: 30, max: 60}"
    mix = f"dataset.mix={{short: {{weight: 3, {short}}}, long: {{input_tokens: 600, output_tokens: 10}}}}"
    pause = "events=[{at: 20, action: pause, duration: 4, replica: 0}]"
    faults = (
        (
            "too few slots",
            "-np",
            2,
            [f"dataset={{{short}}}", "load.concurrency=6", "slo.ttft_ms=3000"],
        ),
        (
            "long prompts beside short ones",
            "-b",
            2048,
            [mix, "load.concurrency=3", "slo.max_itl_ms=1200"],
        ),
        (
            "a paused process",
            "-np",
            4,
            [f"dataset={{{short}}}", "load.concurrency=3", "slo.max_itl_ms=1200", pause],
        ),
    )
    size = options.size(["load.duration=45"], quick=["load.requests=2", "dataset.output_tokens=2"])
    model = options.size("whole", quick="cut")
    for name, flag, value, keys in options.size(faults, quick=faults[:1]):
        print(name)
        remedy = _on_llamacpp(model, flag, value, [*keys, *size])
        if advised := re.search(r"say (?:to )?([\d,]+)", remedy):
            _on_llamacpp(model, flag, int(advised[1].replace(",", "")), [*keys, *size])


def _on_llamacpp(model: str, flag: str, value: int, keys: list[str]) -> str:
    """Returns the first remedy."""
    # With an f16 cache, this CPU build takes seconds over a long prompt's last piece at any -b.
    args = ["-t", 1, "-c", 8192, "-ctk", "f32", "-ctv", "f32", flag, value]
    with tempfile.TemporaryDirectory() as scratch:
        serve = llama.serve_keys(llama.model(model, scratch)) | {"args": args}
        own = [
            f"serve={json.dumps(serve)}",
            f"tokenizer.name={llama.SMOL}",
            f"output.dir={scratch}/run",
        ]
        summary = json.loads(_written(Path(scratch, "run/summary.json"), "run", *own, *keys))
    slo, causes = summary["slo"], summary["diagnosis"]["causes"]
    missed = round((1 - slo["attainment"]) * slo["judged"])
    print(
        f"  {flag} {value}: {missed} of {slo['judged']} missed.",
        *(f"{c['code']} {c['share']:.0%}" for c in causes),
    )
    return str(causes[0]["remedy"]) if causes else ""


def _written(path: Path, *words: str) -> str:
    """What a command wrote there. Its exit code is no guide, since these runs may miss their SLO."""
    done = subprocess.run([*TOKENSTORM, *words], capture_output=True, text=True, check=False)
    if not path.exists():
        raise RuntimeError(done.stderr)
    return path.read_text()


def diagnosing(options: Options) -> None:
    """The diagnosis's time beside that of the rest of the summary, and of all of `report`."""
    case = single_requests((100, 900), (50, 450))
    traffic = Traffic(case, 2500)
    sizes = (1, 60), (8, 60), (1, 1500), (8, 200), (1, 4000), (8, 1500), (8, 6000)
    for replicas, seconds in options.size(sizes, quick=sizes[:1]):
        flags = {"replicas": replicas, "max_batch": 50, "cache_tokens": 0}
        it = Deployment(flags=flags, seed=1, duration_s=seconds, rate=9 * replicas, jitter_ms=0.1)
        with tempfile.TemporaryDirectory() as scratch:
            keys = "slo.ttft_ms=300", f"load.rate={it.rate}"
            folder = write_run(scratch, records_of(case, traffic, it), *keys, per_shard=5000)
            times_s = []
            for _ in range(options.repeats):
                began_s = time.perf_counter()
                run, summary = reduce_run(folder)
                reduced_s = time.perf_counter()
                explanation_of(run, summary)
                explained_s = time.perf_counter()
                _written(Path(scratch, "report.html"), "report", scratch)
                times_s.append(
                    (
                        reduced_s - began_s,
                        explained_s - reduced_s,
                        time.perf_counter() - explained_s,
                    )
                )
        all_s, own_s, report_s = map(min, zip(*times_s, strict=True))
        print(
            f"{summary.requests.ok:,} requests on {replicas}: {own_s:.2f} s, which adds "
            f"{own_s / (all_s - own_s):.0%} to the summary and {own_s / (report_s - own_s):.0%} to `report`"
        )
