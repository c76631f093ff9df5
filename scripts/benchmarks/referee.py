"""Builds and runs referee.c, the server that logs the true timings."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd


@dataclass
class Referee:
    url: str
    truth: pd.DataFrame = field(default_factory=pd.DataFrame)  # filled in once it has stopped
    gaps_ms: dict[str, float] = field(default_factory=dict)


@contextmanager
def referee(
    folder: Path,
    ttft_ms: float = 100,
    itl_ms: float = 20,
    slots: int = 0,
    *,
    hold_head: bool = False,
    pem: Path | None = None,
    pin: tuple[str, ...] = (),
    most_s: int = 600,
) -> Iterator[Referee]:
    program, log = folder / "referee", folder / "truth.csv"
    source = Path(__file__).with_suffix(".c")
    tls = ["-DWITH_TLS", "-lssl", "-lcrypto"] if pem else []
    subprocess.run(["cc", "-O2", "-o", program, source, *tls], check=True)
    env = {"REFEREE_HOLD_HEAD": "1"} if hold_head else {}
    env |= {"REFEREE_PEM": str(pem)} if pem else {}
    command = [*pin, program, *map(str, (0, ttft_ms, itl_ms, slots, log, most_s))]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | env
    ) as server:
        assert server.stdout is not None
        running = Referee(
            f"{'https' if pem else 'http'}://127.0.0.1:{int(server.stdout.readline())}"
        )
        try:
            yield running
        finally:
            server.terminate()
        running.gaps_ms = json.loads(server.stdout.read())
    truth = pd.read_csv(log)
    running.truth = truth.assign(ttft_ms=(truth["first_ns"] - truth["arrived_ns"]) / 1e6)
