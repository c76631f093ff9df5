import threading

import pyarrow as pa

from orchestrator.columns.rows import Labels


def test_another_thread_may_meet_new_labels_during_a_lookup():
    labels, more = Labels(), pa.chunked_array([["timeout", "truncated"]])
    codes = labels.coded("status", pa.chunked_array([["ok", None]]))
    other = threading.Thread(target=labels.coded, args=("status", more))

    def texts():
        other.start()
        other.join(0.2)  # it must wait for the lookup, so this times out
        yield from ("timeout", "truncated")

    assert list(labels.among("status", texts())[codes]) == [False, False]
    other.join()
    assert list(labels.among("status", ["truncated"])) == [False, False, True, False]
