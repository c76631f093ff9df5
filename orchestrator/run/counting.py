"""Counts tokens for a server that gives no usage: on the driver, away from every client's loop."""

import pyarrow as pa

from orchestrator.errors import TargetError
from orchestrator.workload.tokenizer import Tokenizer
from workers.load.recorder import Batch
from workers.records import SCHEMA, decode, encode


def with_counts(batch: Batch, tokenizer: Tokenizer | None) -> bytes:
    """The batch's message, with the tokenizer's counts in place of the client's estimates."""
    if not batch.uncounted or tokenizer is None or not tokenizer.exact:
        return batch.message
    table = decode([batch.message])
    names = ("input_tokens", "output_tokens", "choice_tokens", "token_count_source")
    columns = table.select(names).to_pydict()
    try:
        for row, (prompt, outputs) in batch.uncounted.items():
            each = tokenizer.count_each(outputs)
            if prompt is not None:
                columns["input_tokens"][row] = tokenizer.count(prompt)
            columns["output_tokens"][row] = sum(each)
            columns["choice_tokens"][row] = each if len(each) > 1 else None
            columns["token_count_source"][row] = "tokenizer"
    except TargetError:  # the server's own tokenizer has gone, so the estimates stand
        return batch.message
    for name, values in columns.items():
        column = pa.array(values, SCHEMA.field(name).type)
        table = table.set_column(SCHEMA.get_field_index(name), name, column)
    return encode(table.combine_chunks().to_batches()[0])
