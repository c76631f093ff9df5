import numpy as np
import pyarrow as pa

from orchestrator.columns.digest import Setting, digest
from orchestrator.columns.rows import Labels, Rows
from tests.support.folders import START_NS
from workers.model.record import to_batch


def rows_of(records, closed_loop=False):
    """The reducer's rows and its rows of TPOTs, in order of due time."""
    for index, each in enumerate(records):
        each.request_index = index
    setting = Setting(START_NS, (0, np.inf), closed_loop, Labels())
    piece = digest(pa.Table.from_batches([to_batch(records)]), setting)
    return [Rows(each.__getitem__, setting.labels, closed_loop) for each in piece[:2]]
