"""How quickly a file is checked before the load."""

import json
import tempfile
import time
from pathlib import Path
from random import Random

import pandas as pd

from scripts.benchmarks.options import Options
from scripts.benchmarks.speed import show
from tests.support.plans import plan_of
from tests.support.recording import prose

_ROWS, _START_S = 100_000, 1_767_225_600


def _rows(text: str, n: int) -> dict[str, object]:
    asked = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": text}]
    lengths = {"input_length": 2560, "output_length": 50}
    logged = {"call_type": "acompletion", "status": "success", "startTime": _START_S + n / 10}
    logged |= {"prompt_tokens": 70, "completion_tokens": 50, "messages": asked}
    return {
        "prompts": {"prompt": text, "output_tokens": 50},
        "messages": {"messages": asked, "max_tokens": 50},
        "chats of three turns": {
            "conversations": [{"from": who, "value": text} for who in ("human", "gpt") * 3]
        },
        "lengths and block ids": {"timestamp": n, **lengths, "hash_ids": [0, 1, n, n + 1, n + 2]},
        "a gateway's log, in sessions": logged | {"session_id": n % (_ROWS // 5)},
    }


def reading(options: Options) -> None:
    """The rows a second at which files of several kinds are checked."""
    texts, figures = [prose(Random(n), 60) for n in range(1000)], {}
    count = options.size(_ROWS, quick=100)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "rows.jsonl")
        for kind in _rows("", 0):
            rows = (_rows(f"{n} {texts[n % len(texts)]}", n)[kind] for n in range(count))
            path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
            took_s = []
            for _ in range(options.repeats):
                began = time.perf_counter()
                plan_of(f"dataset.path={path}", "tokenizer.mode=none")
                took_s.append(time.perf_counter() - began)
            median_s = pd.Series(took_s).median()
            figures[kind] = {
                "rows/s": count / median_s,
                "MB/s": path.stat().st_size / 1e6 / median_s,
            }
    show("Checking a file", pd.DataFrame(figures).T)
