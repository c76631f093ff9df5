"""What we decide about a file that does not say: its time unit, its prompts and its first row."""

import pytest

from tests.support.plans import fed

LENGTHS = {"input_length": 20, "output_length": 4}


def last_due_s(plan):
    return fed(plan)[-1].due_ns / 1e9


@pytest.mark.parametrize("more", [{}, {"hash_ids": [1]}, {"session_id": None}])
@pytest.mark.parametrize(
    ("column", "unit_s"),
    [
        ("timestamp_s", 1),
        ("Timestamp (s)", 1),
        ("timestampSeconds", 1),
        ("arrival_time_sec", 1),
        ("timestamp_min", 60),
        ("timestamp_ms", 1e-3),
        ("TIMESTAMPMS", 1e-3),
        ("timestamp_us", 1e-6),
    ],
)
def test_a_columns_name_decides_its_time_unit(column, unit_s, more, read):
    rows = [{column: at, **LENGTHS} | {k: v or at for k, v in more.items()} for at in (0, 10, 30)]
    assert last_due_s(read(rows)) == pytest.approx(30 * unit_s)


@pytest.mark.parametrize("column", ["arrivals", "begins", "items"])
def test_a_words_last_letters_are_no_time_unit(column, read):
    rows = [{column: at, "input_tokens": 5} for at in (0, 30)]
    assert last_due_s(read(rows, f"dataset.fields.timestamp={column}")) == 30


@pytest.mark.parametrize(
    ("times", "last_s"),
    [
        ([0, 20_000, 60_000], 60),
        ([0, 250.5, 1000.5], 1.0005),
        ([0, 0.25, 1.5], 1.5),
        ([1_700_000_000, 1_700_000_060], 60),
    ],
)
def test_mooncakes_names_mean_milliseconds_even_without_hash_ids(times, last_s, read):
    rows = [{"timestamp": at, **LENGTHS} for at in times]
    assert last_due_s(read(rows)) == pytest.approx(last_s)
    assert last_due_s(read(rows, "dataset.time_unit=s")) == times[-1] - times[0]
