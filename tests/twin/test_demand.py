import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.sizing.demand import by_hour

HALVES = [10] * 12 + [30] * 12


def read(tmp_path, text, encoding="utf-8", name="day.csv"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return by_hour(str(tmp_path / name))


@pytest.mark.parametrize(
    "text",
    [
        "10\n30\n",
        "rps\n10\n30\n",
        "0,10\n12,30\n",
        "hour,requests_per_s\n12,30\n0,10\n",
        "Time;Requests/s\r\n00:00;10\r\n12:00;30\r\n\r\n",
        "time\trate\n12 am\t10\n12 pm\t30\n",
        "timestamp,qps\n2026-01-01T00:00:00,10\n2026-01-01T12:00:00,30\n2026-01-02T00:00:00,4\n",
        "hour;rate\n0;10,0\n12;30,0\n",
        ",hour,demand\n0,0,10.0\n1,12,30.0\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_day_as_people_save_it(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == HALVES


def test_an_hour_has_its_peak_and_the_last_rate_goes_on_past_midnight(tmp_path):
    hours = read(tmp_path, "time,rate\n07:30,120\n07:45,5\n22:00,40\n")
    assert hours == [40] * 7 + [120] + [5] * 14 + [40] * 2


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("hour,requests_per_minute\n0,600\n", "not clear that a column has requests a second"),
        ("hour,requests\n0,600\n", "not clear that a column has requests a second"),
        ("hour,chat,batch\n0,1,2\n", "not clear that a column has requests a second"),
        ('hour,rate\n0,"1,200"\n', 'line 2: "1,200" is no rate'),
        ("hour,rate\n0,5\n1,\n", "line 3"),
        ("hour,rate\n0,-5\n", "is no rate"),
        ("hour,rate\n25,5\n", "is no time of day"),
        ("hour,rate\n", "no demand above 0"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, text, told):
    with pytest.raises(InputError, match=told):
        read(tmp_path, text)


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=200))
def test_the_days_peak_is_never_lost_and_no_rate_is_made_up(rates):
    hours = by_hour(rates)
    assert (len(hours), max(hours), set(hours) <= set(rates)) == (24, max(rates), True)
