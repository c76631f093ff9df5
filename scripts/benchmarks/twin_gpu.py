"""Twins from the public GPU runs, each asked about other runs of its server."""

from collections.abc import Sequence
from functools import cache
from typing import TypeVar

import numpy as np

from orchestrator.calibration.experiment import Experiment
from orchestrator.store.twin import Twin
from scripts.benchmarks.options import Options
from tests.support import gpu_twins as runs
from tests.support.twins import calibrated

T = TypeVar("T")


@cache
def _small_twin() -> Twin:
    return calibrated({"step_ms": 30, "max_batch": 4}, budget_s=20, context=1000)[0]


def _twin_of(options: Options, *experiments: Experiment) -> Twin:
    """A fit to these runs takes up to a minute, so --quick only reads them."""
    return _small_twin() if options.quick else runs.twin_of(*experiments)


def _each(options: Options, *cases: T) -> Sequence[T]:
    return options.size(cases, quick=cases[:1])


def _line(title: str, errors: dict[str, tuple[float, bool]]) -> None:
    cells = (
        f"{name} {error:+.1%}{'' if held else ' (outside)'}"
        for name, (error, held) in errors.items()
    )
    print(f"{title}: {', '.join(cells)}")


def _memory_gap(model: str, outputs: tuple[str, ...], options: Options) -> None:
    rows = runs.memory_gap_rows(model)
    fitted = [
        row for row in rows if row["output_len"] in outputs and int(row["max_num_seqs"]) <= 64
    ]
    twin, title = (
        _twin_of(options, *map(runs.memory_gap, fitted)),
        f"memory-gap {model}, outputs {' and '.join(outputs)}",
    )
    if twin.problems:
        print(f"{title}: refused. {twin.problems[0]}")
        return
    others = _each(options, *(row for row in rows if row not in fitted))
    errors, held = np.transpose([runs.memory_gap_error(twin, row) for row in others])
    print(
        f"{title}: the duration of {len(errors)} other runs is off by {np.median(abs(errors)):.1%} at the "
        f"median and {abs(errors).max():.1%} at worst; {held.sum():.0f} are inside the interval"
    )


def gpu_twins(options: Options) -> None:
    """Calibrates on some of the public runs on real GPUs, and predicts others."""
    for model, outputs in _each(
        options, ("7b", ("130", "390")), ("13b", ("130", "390")), ("7b", ("130",))
    ):
        _memory_gap(f"llama-2-{model}", outputs, options)
    # The limits are those that the predicted run was made with.
    for known, asked, streams, kv_tokens in _each(
        options,
        ("gemma-default", "gemma-cap48", 48, 124_740),
        ("gemma-cap48", "gemma-default", 256, 108_522),
    ):
        twin, keys = (
            _twin_of(options, runs.tensward(known)),
            {"max_streams": streams, "kv_tokens": kv_tokens},
        )
        _line(
            f"{known} to {asked}{' REFUSED' * bool(twin.problems)}",
            runs.errors(twin, runs.tensward(asked), slice(192, -96), **keys),
        )
    for series in _each(options, "llama-7b_gpu1", "llama-13b_gpu1", "llama-13b_gpu2"):
        twin = _twin_of(options, *(runs.llm_pilot(series, users) for users in (1, 4, 16)))
        for users in _each(options, 2, 8, 32, 64):
            errors = runs.errors(
                twin, runs.llm_pilot(series, users), max_streams=users, kv_tokens=10**6
            )
            _line(
                f"llm-pilot {series}{' REFUSED' * bool(twin.problems)}, {users} users",
                {name: errors[name] for name in ("e2e", "ttft")},
            )
    for name in _each(options, "pro6000-llama8b", "pro6000-qwen32b-tp2", "pro6000-qwen30b-moe-dp2"):
        twin = _twin_of(options, runs.llmservingsim(name))
        figures = twin.checks[0].figures
        cells = ", ".join(
            f"{figure} {figures[figure].error:+.1%}" for figure in ("ttft_ms.mean", "e2e_ms.mean")
        )
        print(f"{name}, its last 30%{' REFUSED' * bool(twin.problems)}: {cells}")
