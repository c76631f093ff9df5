import html
import json
from base64 import b64encode, urlsafe_b64encode
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.model.target import redact

KEYS = st.text('abXY019/+=&"\\ é~?', min_size=6, max_size=20).map("k{}z".format)
ESCAPINGS = [
    str,
    quote,
    quote_plus,
    html.escape,
    lambda key: quote(quote(key, safe=""), safe=""),
    lambda key: quote(key, safe="").replace("%2F", "%2f").replace("%2B", "%2b"),
    lambda key: json.dumps(key)[1:-1].replace("/", "\\/"),
    lambda key: json.dumps(key)[1:-1].replace("=", "\\u003d").replace("+", "\\u002B"),
    lambda key: json.dumps(json.dumps(key)[1:-1])[1:-1],
]


@settings(max_examples=40)
@given(KEYS)
def test_an_escaped_key_is_redacted(key):
    assert {redact(f"bad key {escape(key)}.", [key]) for escape in ESCAPINGS} == {"bad key ***."}


@settings(max_examples=20)
@given(KEYS)
@pytest.mark.parametrize("before", ["", "Bearer ", "x:"])
def test_a_key_in_base64_is_redacted_at_any_alignment(before, key):
    for encode in (b64encode, urlsafe_b64encode):
        encoded = encode(f"{before}{key}".encode()).decode()
        start, _, end = redact(encoded, [key]).partition("***")
        assert (len(start), len(end.rstrip("=")) <= 1) == (-(-len(before) * 4 // 3), True)
        assert redact(quote(encoded), [key]) == f"{quote(start)}***{quote(end)}"


def test_a_short_secret_is_redacted_only_where_it_stands_alone():
    assert redact("latest tests: pw=test, pw%3Dtest", ["test"]) == "latest tests: pw=***, pw%3D***"


def test_a_long_key_that_is_cut_off_or_in_another_case_is_redacted():
    key = "sk-Ab3dEf6hIj9kLm2nOp5qRs8t"
    for echo in (key[:-4], key[:16], key.lower()):
        assert redact(f"bad key {echo}...", [key]) == "bad key ***..."
