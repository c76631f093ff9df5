"""The progress line: tqdm on a terminal, and a plain line now and then elsewhere."""

import os
import sys
from collections import deque
from statistics import median

from tqdm import tqdm

from orchestrator.console import say
from workers.load.tally import Tally

_PLAIN_EVERY_S = 5
_RATES_OVER_S = 3


class Progress:
    def __init__(self, seconds: float | None, requests: int | None, warmup_s: float) -> None:
        self._timed, self._total = seconds is not None, seconds or requests
        self._warmup_s = warmup_s
        self._recent: deque[tuple[float, int, int]] = deque([(0.0, 0, 0)])
        self._next_line_s: float = _PLAIN_EVERY_S
        layout = "{percentage:3.0f}%|{bar:10}| {desc}"
        drawn = sys.stderr.isatty() and not os.environ.get("TQDM_DISABLE")
        self._bar = tqdm(total=1, bar_format=layout, leave=False) if drawn else None

    def update(self, elapsed_s: float, tallies: list[Tally]) -> None:
        started, ended = sum(t.started for t in tallies), sum(t.ended for t in tallies)
        chunks = sum(t.chunks for t in tallies)
        while len(self._recent) > 1 and self._recent[1][0] < elapsed_s - _RATES_OVER_S:
            self._recent.popleft()
        then_s, started_then, chunks_then = self._recent[0]
        self._recent.append((elapsed_s, started, chunks))
        if elapsed_s <= then_s:
            return
        ttfts = [t.recent_ttft_ms for t in tallies if t.recent_ttft_ms is not None]
        done = (elapsed_s if self._timed else ended) / (self._total or 1)
        phase = " warming up" if elapsed_s < self._warmup_s else ""
        line = (
            f"{elapsed_s:.0f} s{' draining' if self._timed and done > 1 else phase}, "
            f"{(started - started_then) / (elapsed_s - then_s):,.1f} req/s, "
            f"{started - ended:,} in flight, "
            f"{max(0, chunks - chunks_then) / (elapsed_s - then_s):,.0f} tok/s, "
            f"TTFT {f'{median(ttfts):,.0f} ms' if ttfts else '-'}, "
            f"{sum(t.failed for t in tallies):,} errors"
        )
        if self._bar is not None:
            self._bar.n = min(1, done)
            self._bar.set_description_str(line)
        elif elapsed_s >= self._next_line_s:
            self._next_line_s = elapsed_s + max(_PLAIN_EVERY_S, min(60, elapsed_s / 10))
            say(f"{min(1, done):4.0%}  {line}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
