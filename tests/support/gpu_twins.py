"""Twins from public runs on real GPUs, and their errors on other runs of the same server."""

import csv
import gzip
import json

import numpy as np

from orchestrator.calibration.calibrate import from_runs
from orchestrator.calibration.experiment import Experiment
from orchestrator.calibration.runs import experiment_of
from orchestrator.scenario.schema import Scenario, TwinKeys
from orchestrator.steps.timings import Timings
from orchestrator.twin.gains import Asking
from orchestrator.twin.replay import Times
from orchestrator.twin.traffic import Traffic
from tests.support.folders import analysis_of, record
from tests.support.gpu_runs import records_of
from tests.support.programs import public_data

_MEMORY_GAP_REQUESTS, _MEMORY_GAP_PROMPT = 2000, 250


def experiment(name, records, *, closed_loop):
    for number, each in enumerate(records):
        each.conversation = number
    return experiment_of(name, analysis_of(records, closed_loop=closed_loop))


def twin_of(*experiments):
    return from_runs(experiments, Scenario(), 0)


def errors(twin, experiment, counted=slice(None), **keys):
    """For each figure: predicted over measured, less 1, and whether its interval holds."""
    ends = Asking(twin, TwinKeys(**keys), experiment.traffic).ends(gaps=False)
    places = np.flatnonzero(experiment.counted)[counted]
    figures = {
        "rate": lambda t: len(places) / np.ptp(t.last_s[places]),
        **{
            name: lambda t, name=name: np.nanmean(t.ms[f"{name}_ms"][places])
            for name in ("e2e", "ttft", "tpot")
        },
        "ttft_p50": lambda t: np.median(t.ms["ttft_ms"][places]),
        "ttft_p99": lambda t: np.quantile(t.ms["ttft_ms"][places], 0.99),
    }
    found = {}
    for name, figure in figures.items():
        (own, *others), real = map(figure, ends), figure(experiment.times)
        found[name] = own / real - 1, min(own, *others) <= real <= max(own, *others)
    return found


def tensward(name):
    return experiment(name, records_of(f"tensward/{name}", spread=False), closed_loop=True)


def llmservingsim(name):
    return experiment(name, records_of(f"llmservingsim/{name}", spread=False), closed_loop=False)


def llm_pilot(series, users):
    """Its first gap ends at a message with no token."""
    text = gzip.decompress(public_data(f"gpu/llm-pilot/{series}_h100_u{users}.csv.gz").read_bytes())
    rows = [row for row in csv.DictReader(text.decode().splitlines()) if row["status"] == "200"]
    rows.sort(key=lambda row: int(row["start_timestamp"]))
    records = []
    for row in rows:
        offsets_ms = np.cumsum(json.loads(row["latency_ms_per_token"]))
        offsets_ms = offsets_ms[min(1, len(offsets_ms) - 1) :]
        sent_ms = int(row["start_timestamp"]) - int(rows[0]["start_timestamp"])
        records.append(
            record(
                offsets_ms * 1.0,
                sent_ms,
                input_tokens=int(row["n_input_tokens"]),
                output_tokens=len(offsets_ms),
            )
        )
    return experiment(f"{users} users", records, closed_loop=True)


def memory_gap_rows(model):
    rows = csv.DictReader(public_data("gpu/memory-gap/runs.csv").read_text().splitlines())
    return [row for row in rows if row["model"] == model and 16 <= int(row["max_num_seqs"]) <= 256]


def memory_gap(row):
    """Only its duration and its mean TPOT are known, so its first tokens are laid out evenly."""
    output, zeros = int(row["output_len"]), np.zeros(_MEMORY_GAP_REQUESTS)
    answer_s = float(row["mean_tpot_ms"]) * (output - 1) / 1000
    first_s = np.linspace(0.05, float(row["duration"]) - answer_s, len(zeros))
    traffic, none = Traffic.of(0, [_MEMORY_GAP_PROMPT] * len(zeros), output), zeros.astype(int)
    moments_s, lengths = (
        (zeros, first_s, first_s + answer_s),
        (traffic.prompt * 1.0, zeros, zeros + output),
    )
    times = Times(*moments_s, zeros, traffic.output, none)
    timings = Timings(*moments_s, *lengths, none, none, np.zeros(0))
    return Experiment(
        "run", "mixed", traffic, times, zeros == 0, timings, max_streams=int(row["max_num_seqs"])
    )


def memory_gap_error(twin, row):
    """Of the run's duration, with the limits that it had; and whether the interval holds."""
    keys = TwinKeys(
        max_streams=int(row["max_num_seqs"]), batch_tokens=512, kv_tokens=16 * int(row["kv_blocks"])
    )
    traffic = Traffic.of(0, [_MEMORY_GAP_PROMPT] * _MEMORY_GAP_REQUESTS, int(row["output_len"]))
    own, quick, slow = (
        times.last_s.max() for times in Asking(twin, keys, traffic).ends(gaps=False)
    )
    return own / float(row["duration"]) - 1, quick <= float(row["duration"]) <= slow
