"""What we decide about a file that does not say: its time unit, its prompts and its first row."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.plans import fed, plan_of, prompts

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


@pytest.mark.parametrize("column", ["input", "user"])
@pytest.mark.parametrize(
    "texts",
    [
        ["请介绍一下北京的历史。"],
        ["你好"],
        ["กรุงเทพมหานครมีประวัติอย่างไร"],
        ["東京の歴史を教えて", "hi"],
        ["hello", "42", "How are you?"],
    ],
)
def test_text_without_spaces_is_sent_beside_its_length(column, texts, read):
    assert prompts(read([{column: text, "input_tokens": 12} for text in texts])) == texts


@pytest.mark.parametrize(
    "users", [["u1", "u2"], [7, 8], ["a@b.org", "John Smith"], ["张三", "José"], ["9f" * 16] * 2]
)
def test_a_traces_user_is_no_prompt(users, read):
    plan = read([{"user": user, "input_tokens": 300} for user in users])
    assert [len(text.split()) for text in prompts(plan)] == [300, 300]


def test_a_guessed_prompt_column_may_have_no_spaces(read):
    texts = ["请介绍一下北京的历史。", "Hi"]
    assert prompts(read([{"问题": text} for text in texts])) == texts


def test_a_repeat_keeps_a_shared_opening_that_has_no_spaces(read):
    opening = "你是一个很有耐心的助手。" * 8
    rows = [{"prompt": opening + question} for question in ("为什么", "怎么做")]
    sent = prompts(read(rows, "load.requests=4", "dataset.cache_bust=true"))
    assert (len(set(sent)), {text.startswith(f"s {opening}") for text in sent}) == (4, {True})


@settings(max_examples=30)
@given(
    st.lists(st.text("ab1_", min_size=1, max_size=8), max_size=4),
    st.text("北京历史กรุงเทพ", min_size=8, max_size=30),
    st.sampled_from(["input", "user"]),
    st.integers(1, 5000),
    st.randoms(),
)
def test_one_sentence_makes_the_whole_column_text(
    tmp_path_factory, words, sentence, column, tokens, rng
):
    rng.shuffle(texts := [*words, sentence])
    path = tmp_path_factory.mktemp("any") / "a.json"
    path.write_text(json.dumps([{column: text, "input_tokens": tokens} for text in texts]))
    assert prompts(plan_of(f"dataset.path={path}", "dataset.shuffle=false")) == texts


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("more", [{"version": "1"}, {"license": 2}])
def test_a_first_row_with_a_name_is_no_metadata(count, more, read):
    tasks = [f"Do task {n}" for n in range(count)]
    assert prompts(read([{"name": "a", **more, "task": task} for task in tasks])) == tasks


def test_a_first_row_with_a_list_is_no_wrapper(read):
    tasks = ["Do this", "Do that"]
    assert prompts(read([{"task": task, "tags": ["easy", "new"]} for task in tasks])) == tasks


@pytest.mark.parametrize("more", [{}, {"about": "My own prompts"}])
def test_metadata_is_left_out_and_named_if_it_could_be_a_prompt(more, read):
    plan = read([{"name": "mine", "version": "1", **more}, {"name": "a", "task": "Do this"}])
    assert prompts(plan) == ["Do this"]
    assert ["line 1" in note for note in plan.datasets[0].notes] == [True] * len(more)


@pytest.mark.parametrize(
    "more", [{"dataset_info": {"tokenizer": "a/b", "n": 40}}, {"source": "web"}]
)
def test_llm_load_tests_metadata_needs_no_warning(more, read):
    header = {"name": "mine", "version": "0.1.1", "license": "MIT License", **more}
    plan = read([header, {"question": "Why?", "source": "book"}])
    assert (prompts(plan), plan.datasets[0].notes) == (["Why?"], [])


@pytest.mark.parametrize("written", ["1,030.75", "1.030,75", "1\u00a0030,75", "1'030.75"])
def test_a_timestamp_may_have_both_thousands_and_decimals(written, read):
    plan = read(f"timestamp_s;input_tokens\n0;5\n{written};5\n", name="a.csv")
    assert last_due_s(plan) == 1030.75
