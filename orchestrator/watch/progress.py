"""The live view: a small dashboard on a terminal, and a plain line now and then elsewhere."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from orchestrator.console import number, percent, printable, say
from orchestrator.judge.slo import allows
from orchestrator.watch.live import PERCENTS, Moment

_PLAIN_EVERY_S = 5
_LOW_HEADROOM = 0.25
_WIDE = 150  # columns, from which the rows stand in two blocks


class Progress:
    def __init__(
        self, seconds: float | None, requests: int | None, warmup_s: float, target: float
    ) -> None:
        """`target` is the attainment that the SLO needs."""
        self._timed, self._total = seconds is not None, seconds or requests
        self._warmup_s, self._target = warmup_s, target
        self._next_line_s: float = _PLAIN_EVERY_S
        self._live: Live | None = None
        console = Console(stderr=True, force_jupyter=False)
        if (
            sys.stderr.isatty()
            and not console.is_dumb_terminal
            and not os.environ.get("TQDM_DISABLE")
        ):
            self._live = Live(
                console=console, auto_refresh=False, transient=True, redirect_stdout=False
            )
            self._live.start()

    def update(self, now: Moment) -> None:
        done = (now.elapsed_s if self._timed else now.counters.ended) / (self._total or 1)
        phase = (
            " draining"
            if self._timed and done > 1
            else " warming up" * (now.elapsed_s < self._warmup_s)
        )
        when = f"{max(0, now.elapsed_s):.0f} s{phase}"
        if self._live is not None:
            with suppress(OSError, SystemExit):  # the terminal has been closed
                self._live.update(
                    self._dashboard(now, min(1, done), when, self._live.console.width), refresh=True
                )
        elif now.elapsed_s >= self._next_line_s:
            self._next_line_s = now.elapsed_s + max(_PLAIN_EVERY_S, min(60, now.elapsed_s / 10))
            say(f"{min(1, done):4.0%}  {when}, {_line(now)}")

    def announce(self, news: str) -> None:
        if self._live is None:
            say(news)
            return
        with suppress(OSError, SystemExit):
            self._live.console.print(Text(printable(news)))

    def close(self) -> None:
        if self._live is not None:
            with suppress(OSError, SystemExit):
                self._live.stop()

    def _dashboard(self, now: Moment, done: float, when: str, width: int) -> RenderableType:
        top = Table.grid(padding=(0, 2))
        warning = Text(now.alarm, "bold red")
        top.add_row(
            ProgressBar(1, done, width=min(40, width // 3)),
            Text(f"{max(0, done):.0%}  {when}"),
            warning,
        )
        rows = [(Text(name, "bold"), Text(text, style)) for name, text, style in self._rows(now)]
        table = Table.grid(padding=(0, 2))
        half = -(-len(rows) // 2) if width >= _WIDE else len(rows)
        for place, row in enumerate(rows[:half]):
            table.add_row(*row, *(cell for other in rows[half + place :][:1] for cell in other))
        return Group(top, table)

    def _rows(self, now: Moment) -> Iterator[tuple[str, str, str]]:
        counts, server = now.counters, now.server
        rates = f"{number(now.offered_per_s)}/s offered, {number(now.finished_per_s)}/s finished"
        yield "Requests", f"{rates}, {counts.started - counts.ended:,} in flight", ""
        yield "Output", f"{number(now.tokens_per_s)} tokens/s", ""
        for name, figures in {"TTFT": now.ttft_ms, "TPOT": now.tpot_ms}.items():
            cells = [f"p{p} {number(ms):<7}" for p, ms in zip(PERCENTS, figures, strict=False)]
            yield name, f"{' '.join(cells)} ms, in the last 10 s" if cells else "-", ""
        if now.attainment is not None:
            met = f"{percent(now.attainment)} of {counts.judged:,} met it, and {percent(self._target)} must"
            yield "SLO", met, "green" if allows(self._target, 1 - now.attainment) else "red"
        kinds = sorted(counts.errors.items(), key=lambda kind: -kind[1])[:4]
        errors = ", ".join(
            f"{count:,} {kind.replace('_', ' ').replace('http', 'HTTP')}" for kind, count in kinds
        )
        yield "Errors", errors or "none", "red" if errors else ""
        if counts.canaries:
            yield (
                "Canaries",
                f"{counts.wrong_canaries:,} of {counts.canaries:,} wrong",
                "red" * bool(counts.wrong_canaries),
            )
        told = [f"{server[name]:,.0f} {name}" for name in ("running", "waiting") if name in server]
        shares = {"kv_cache_use": "KV cache in use", "cache_hit_share": "cache hits"}
        told += [f"{server[name]:.0%} {title}" for name, title in shares.items() if name in server]
        if told:
            yield "Server", ", ".join(told), ""
        yield (
            "Clients",
            f"{now.headroom:.0%} headroom on the busiest",
            "red" * (now.headroom < _LOW_HEADROOM),
        )


class PredictingProgress:
    """Virtual seconds pass too quickly to watch, and their figures are not yet marked as predicted."""

    def __init__(self, seconds: float | None, requests: int | None) -> None:
        self._seconds, self._requests = seconds, requests
        self._next_line_s = monotonic() + _PLAIN_EVERY_S

    def update(self, now: Moment) -> None:
        if monotonic() >= self._next_line_s:
            self._next_line_s = monotonic() + _PLAIN_EVERY_S
            done = (
                now.elapsed_s / self._seconds
                if self._seconds
                else now.counters.ended / (self._requests or 1)
            )
            say(f"{min(1, done):4.0%} predicted")

    def announce(self, news: str) -> None:
        """The summary says it."""

    def close(self) -> None:
        """It holds nothing."""


def _line(now: Moment) -> str:
    counts, ttft = now.counters, f"{now.ttft_ms[0]:,.0f} ms" if now.ttft_ms else "-"
    return (
        f"sent {now.offered_per_s:,.1f} and finished {now.finished_per_s:,.1f} req/s, "
        f"{counts.started - counts.ended:,} in flight, {now.tokens_per_s:,.0f} tok/s, "
        f"TTFT {ttft}, {counts.failed:,} errors{now.alarm and ', '}{now.alarm}"
    )
