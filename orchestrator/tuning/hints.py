"""The step in a tuning's grid that a diagnosis calls for."""

from collections.abc import Iterator

from orchestrator.scenario.flags import flag_named
from orchestrator.store.diagnosis import Cause, Code
from orchestrator.study.grid import Grid, Place
from orchestrator.tuning.proposals import is_ordered

# As vLLM, SGLang, llama.cpp and the simulator spell them.
_BATCH = "--max-num-seqs --max-running-requests --parallel -np --max-batch"
_STEP = "--max-num-batched-tokens --chunked-prefill-size --batch-size -b --ubatch-size -ub"
_STEP += " --batch-tokens"
_MEMORY = "--gpu-memory-utilization --mem-fraction-static --max-total-tokens --ctx-size -c"
_MEMORY += " --kv-tokens"
_CACHE = "--kv-offloading-size --hicache-ratio --cache-ram --cache-tokens"
_UP, _DOWN = 1, -1
_STEPS: dict[Code, tuple[str, int]] = {
    "batch_full": (_BATCH, _UP),
    "slow_decode": (_BATCH, _DOWN),
    "prefill_backlog": (_STEP, _UP),
    "prefill_interference": (_STEP, _DOWN),
    "kv_full": (_MEMORY, _UP),
    "cache_misses": (_CACHE, _UP),
    "frontend": ("--api-server-count --tokenizer-worker-num --threads-http", _UP),
}


def hinted(grid: Grid, place: Place, causes: list[Cause]) -> Iterator[tuple[Place, Code]]:
    """The neighbours of a setting that would ease the greatest cause of its misses."""
    if not causes or causes[0].code not in _STEPS or None in place:
        return
    flags, way = _STEPS[causes[0].code]
    for axis, (key, value) in enumerate(grid.values_at(place).items()):
        values, name = grid.axes[key], key.partition(".flags.")[2]
        if name and flag_named(name, "llamacpp") in flags.split() and is_ordered(values):
            beyond = [each for each in values if way * each > way * value]
            for nearest in sorted(beyond)[::way][:1]:
                yield (*place[:axis], values.index(nearest), *place[axis + 1 :]), causes[0].code
