"""Public runs on real GPUs as records. They have only each request's first and last token."""

import gzip
import json

import numpy as np

from tests.support.folders import judged, record
from tests.support.programs import public_data

_FIELDS = {
    "tensward": (
        "dispatch_ns",
        "first_content_ns",
        "terminal_ns",
        "prompt_tokens",
        "committed_output_tokens",
    ),
    "llmservingsim": ("queued_ts", "first_token_ts", "last_token_ts", "input_toks", "output_toks"),
}


def records_of(name, *, spread):
    """With `spread`, the other tokens lie evenly between those two."""
    source = name.partition("/")[0]
    path = public_data(f"gpu/{name}/requests.jsonl{'.gz' * (source == 'tensward')}")
    text = gzip.decompress(path.read_bytes()) if source == "tensward" else path.read_bytes()
    rows = [[row[field] for field in _FIELDS[source]] for row in map(json.loads, text.splitlines())]
    ms, zero = 1e-6 if source == "tensward" else 1e3, min(rows)[0]
    return [
        record(
            (np.linspace(first, last, output if spread else 2) - sent) * ms,
            (sent - zero) * ms,
            input_tokens=prompt,
            output_tokens=output,
        )
        for sent, first, last, prompt, output in sorted(rows)
    ]


def summary_of(name, *keys, spread=False):
    return judged(records_of(name, spread=spread), *keys, closed_loop=name.startswith("tensward"))
