"""Chooses what a diagnosis reads: the whole run, or a few excerpts where that would not fit in memory.

The excerpts of a large run lie at even steps through its misses, so each stands for as many of them.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from orchestrator.columns.percentiles import Floats, Ints, Mask, percentiles
from orchestrator.columns.rows import Label, Rows
from orchestrator.diagnosis.excerpt import Excerpt
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.spread import MOST_KEPT_CHUNKS
from orchestrator.scenario.tenants import shares_a_server, targets_of

MOST_REQUESTS = 40_000  # of a run that is read whole
_EXCERPTS, _REQUESTS, _CHUNKS = 3, 4000, 400_000  # and the usual size of each
_MOST_SHARE = 0.4  # of the run, beyond which there is no further excerpt
_LIVES = 4  # an excerpt holds at least so many times the requests that are open at once
_MOST_ADDRESSES = 256
_ADDRESSES: tuple[Label, ...] = ("url", "header_value", "peer")


def excerpts_of(
    run: Analysis, wanted: Callable[[Rows], Mask], most_open: int, tenant: str = ""
) -> Iterator[Excerpt]:
    """`wanted` selects the requests that they should lie among. Only the `tenant`'s are explained."""
    count, chunks = len(run.requests), run.requests.total(lambda r: r.chunks)
    if count <= MOST_REQUESTS and chunks <= MOST_KEPT_CHUNKS:
        yield excerpt_of(run, -np.inf, np.inf, tenant)
        return
    size = max(min(_REQUESTS, int(_CHUNKS * count / max(1, chunks))), _LIVES * most_open, 100)
    size = min(size, MOST_REQUESTS)
    every = run.requests.samples(lambda r: r.due_s)
    own = run.requests.samples(lambda r: r.due_s[wanted(r)]) or every
    done, excerpts = 0, int(np.clip(_MOST_SHARE * count / size, 1, _EXCERPTS))
    for at_s in percentiles(own, (np.arange(excerpts) + 0.5) * 100 / excerpts):
        place = run.requests.count(lambda r, at_s=at_s: r.due_s < at_s)  # type: ignore[misc]
        # More comes before than after, since that is where a queue's cause lies.
        first = max(done, min(place - 2 * size // 3, count - size))
        if first <= place and first < count:
            done = min(count, first + size)
            since_s, until_s = every.at(np.array([first, done - 1]))
            yield excerpt_of(
                run, since_s if first else -np.inf, until_s if done < count else np.inf, tenant
            )


def excerpt_of(run: Analysis, since_s: float, until_s: float, tenant: str = "") -> Excerpt:
    targets = targets_of(run.scenario)
    beside = run.sent_with(
        lambda keys: tenant not in targets or shares_a_server(keys, targets[tenant])
    )

    def overlaps(rows: Rows) -> Mask:
        found = (rows.due_s <= until_s) & ((rows.due_s >= since_s) | (rows.end_s >= since_s))
        return np.asarray(found & beside(rows))

    rows = run.requests.taken(overlaps, 2 * MOST_REQUESTS)
    chosen = (rows.due_s >= since_s) & rows.of_tenant(tenant)
    # What ends later met prompts that the excerpt lacks.
    if (within := chosen & (rows.end_s <= until_s)).sum() > chosen.sum() / 4:
        chosen = within
    span_s = since_s, until_s
    return Excerpt(rows, chosen, span_s, *_addresses(run, rows), *_chunks(run, rows))


def _addresses(run: Analysis, rows: Rows) -> tuple[Ints, list[str]]:
    by_apis = len({keys.api for keys in targets_of(run.scenario).values()}) > 1
    for label in _ADDRESSES[by_apis:]:  # two routes of one server are no two replicas
        codes, address = np.unique(rows[label], return_inverse=True)
        if 1 < (codes >= 0).sum() <= min(_MOST_ADDRESSES, len(address) / 5):
            names = [*run.requests.labels.codes[label], "no address"]
            # By name, since the codes follow the order of the shards.
            ordered = sorted(names[code] for code in codes)
            return np.array([ordered.index(names[code]) for code in codes])[address], ordered
    return np.zeros(len(rows.warmup), np.int64), []


def _chunks(run: Analysis, rows: Rows) -> tuple[Ints, Floats]:
    """With too many chunks, only the first and last tokens' times are used."""
    indices, served = rows.request_index, ~np.isnan(rows.first_token_ns)
    counts, places = np.zeros((2, len(indices)), np.int64)
    if not served.any() or rows.chunks.sum() > MOST_KEPT_CHUNKS:
        return counts, np.zeros(0)
    order, found = np.argsort(indices), list[pa.Array]()
    for piece in run.chunk_times(int(indices.min()), int(indices.max())):
        own = order[indices[order].searchsorted(piece.request_index).clip(max=len(order) - 1)]
        new = (indices[own] == piece.request_index) & (counts[own] == 0) & served[own]
        counts[own[new]] = piece.counts[new]
        places[own[new]] = sum(map(len, found)) + np.arange(new.sum())
        if new.any():
            bounds = np.append(0, piece.counts.cumsum())
            lists = pa.LargeListArray.from_arrays(bounds, piece.offsets_ns)
            found.append(lists if new.all() else lists.filter(new))
    if not found:
        return counts, np.zeros(0)
    lists = found[0] if len(found) == 1 else pa.concat_arrays(found)
    offsets_ns = lists.take(places[counts > 0]).flatten().to_numpy()
    chunks_s = np.repeat(rows.sent_ns, counts)
    chunks_s += offsets_ns
    chunks_s /= 1e9
    return counts, chunks_s
