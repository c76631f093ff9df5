"""The simulator's settings and command line, apart from it so that `--help` need not load it."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field, fields


@dataclass(frozen=True)
class Speeds:
    step_ms: float = field(default=10.0, metadata={"help": "the fixed cost of a step"})
    decode_ms: float = field(
        default=0.15, metadata={"help": "added for each sequence in the batch"}
    )
    prefill_ms: float = field(default=0.03, metadata={"help": "added for each prompt token"})
    max_batch: int = field(default=64, metadata={"help": "sequences that decode at once"})
    max_queue: int = field(default=10_000, metadata={"help": "waiting requests; more get a 503"})


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        "tokenstorm simulate", description="Serve a simulated batching LLM server."
    )
    made.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    made.add_argument(
        "--port", type=_within(int, 0, 65535), default=8000, help="0 picks a free one"
    )
    for speed in fields(Speeds):
        made.add_argument(
            f"--{speed.name.replace('_', '-')}",
            type=_within(int, 1, 10**9) if speed.type is int else _within(float, 0, 10**9),
            default=speed.default,
            metavar="N",
            help=f"{speed.metadata['help']} (default: %(default)s)",
        )
    return made


def _within(kind: Callable[[str], float], least: int, most: int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return value

    return number
