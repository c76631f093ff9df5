"""A request from a file is sent with its own fields, and its cap stays a cap."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import InputError
from tests.support.plans import fed, plan_of
from workers.dialects import planned_length, request_body
from workers.dialects.query import Query
from workers.model.target import Target

ASKED = [{"role": "user", "content": "Is it raining?"}]
SCHEMA = {"name": "a", "schema": {"type": "object"}}
FORMAT = {"type": "json_schema", "json_schema": SCHEMA}


def sent(plan, api="chat", **keys):
    """Each request's fields, other than its prompt and streaming, and its planned length."""
    target, found = Target([], api, **keys), []
    usual = ("model", "messages", "input", "prompt", "inputs", "stream", "stream_options")
    for step in (step for session in fed(plan) for step in session.steps):
        query = Query("m", list(step.messages()), step.output_tokens)
        body = request_body(query, target, step.body)
        fields = {name: value for name, value in body.items() if name not in usual}
        found.append((fields, planned_length(query, target, step.body)))
    return found


LAYOUTS = {
    "flat": lambda request: request,
    "batch": lambda request: {"custom_id": "1", "body": request},
    "log": lambda request: {"request": request, "tags": ["prod"]},
    "as text": lambda request: {"request_body": json.dumps(request)},
    "nested": lambda request: {"id": 1, "data": request},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cap", ["max_tokens", "max_completion_tokens"])
def test_a_cap_alone_stays_a_cap(layout, cap, read):
    fields = {cap: 4096, "temperature": 0.2, "stop": ["END"], "seed": 7}
    plan = read([LAYOUTS[layout]({"messages": ASKED, **fields})])
    assert sent(plan) == sent(plan, min_tokens=True) == [(fields, None)]
    assert not plan.datasets[0].notes


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("completions", {"max_tokens": 9, "top_p": 0.5}),
        ("messages", {"max_tokens": 9, "top_p": 0.5}),
        ("responses", {"max_output_tokens": 9, "top_p": 0.5}),
        ("tgi", {"parameters": {"details": True, "max_new_tokens": 9, "top_p": 0.5}}),
        ("sglang", {"text": "Why?", "sampling_params": {"max_new_tokens": 9, "top_p": 0.5}}),
    ],
)
@pytest.mark.parametrize("cap", ["max_completion_tokens", "max_output_tokens", "max_new_tokens"])
def test_each_api_gets_the_fields_where_it_reads_them(api, fields, cap, read):
    plan = read([{"prompt": "Why?", cap: 9, "top_p": 0.5}], f"target.api={api}")
    assert sent(plan, api) == [(fields, None)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "logged",
    [
        {"usage": {"prompt_tokens": 9, "completion_tokens": 100}},
        {"response": {"usage": {"output_tokens": 100}}},
        {"response": {"status_code": 200, "body": {"usage": {"completion_tokens": 100}}}},
        {"response_body": json.dumps({"usage": {"completion_tokens": 100}})},
        {"completion_tokens": 100},
        {"usage.completion_tokens": 100},
        {"usage": {"completion_tokens": 200}, "n": 2},
    ],
)
def test_a_logged_length_is_used(layout, logged, read):
    plan = read([LAYOUTS[layout]({"messages": ASKED, "max_tokens": 4096}) | logged] * 2)
    assert sent(plan) == [({"max_tokens": 100, "ignore_eos": True}, 100)] * 2


@pytest.mark.parametrize("logged", [{"usage": {"completion_tokens": 0}}, {"completion_tokens": 0}])
def test_a_logged_failure_keeps_its_cap(logged, read):
    assert sent(read([{"messages": ASKED, "max_tokens": 9, **logged}])) == [
        ({"max_tokens": 9}, None)
    ]


def test_a_recorded_answer_gives_the_length_within_the_cap(read):
    chat = [*ASKED, {"role": "assistant", "content": "x" * 80}]
    plan = read([{"messages": chat, "max_tokens": cap} for cap in (4096, 5)])
    assert [length for _, length in sent(plan)] == [20, 5]


@pytest.mark.parametrize(
    ("key", "length"),
    [("dataset.output_tokens=50", 50), ("dataset.fields.output_tokens=max_tokens", 9)],
)
def test_the_scenario_can_ask_for_lengths(key, length, read):
    plan = read([{"prompt": "Why?", "max_tokens": 9}], key)
    assert sent(plan) == [({"max_tokens": length, "ignore_eos": True}, length)]


def test_a_cap_does_not_count_against_the_context(read):
    plan = read([{"prompt": "Why?", "max_tokens": 4096}], "target.max_context=2048")
    assert sent(plan) == [({"max_tokens": 4096}, None)]


def test_a_canary_has_room_for_its_code(read):
    plan = read([{"prompt": "Why?", "max_tokens": n} for n in (1, 99)], "load.canaries=1")
    assert [fields["max_tokens"] for fields, _ in sent(plan)] == [32, 99]


def test_joined_rows_keep_their_own_fields(read):
    rows = [{"prompt": "Why?", "max_tokens": 5}, {"prompt": "How?", "response_format": FORMAT}]
    assert sent(read(rows, "dataset.turns=2")) == [
        ({"max_tokens": 5}, None),
        ({"response_format": FORMAT}, None),
    ]


def test_scripted_sessions_and_spans_keep_their_caps(read):
    about = {"operation.name": "chat", "request.max_tokens": 9, "request.temperature": 0.5}
    about["input.messages"] = ASKED
    span = {
        "start_time": 1,
        "end_time": 2,
        "attributes": {f"gen_ai.{k}": v for k, v in about.items()},
    }
    turn = {"messages": ASKED, "max_tokens": 9, "extra": {"temperature": 0.5}}
    for row in (span, {"turns": [turn]}):
        assert sent(read([row])) == [({"max_tokens": 9, "temperature": 0.5}, None)]


def test_a_tables_cells_are_parsed(read):
    table = "Prompt;Max Tokens;Temperature;Seed;Stop;Ignore EOS\nWhy?;1,000;0,5;7.0;1;FALSE\nHow?;-1;;;;"
    first = {"max_tokens": 1000, "temperature": 0.5, "seed": 7, "stop": "1", "ignore_eos": False}
    assert sent(read(table, name="a.csv")) == [(first, None), ({}, None)]
    with pytest.raises(InputError, match='line 1: max_tokens is "many"'):
        read([{"prompt": "Why?", "max_tokens": "many"}])


def test_a_datasets_own_columns_are_not_sent(read):
    row = {"prompt": "Why?", "seed": "A story", "reasoning": "Since", "regex": "a+", "level": 3}
    assert sent(read([row | {"text": {"en": "Why?"}}])) == [({}, None)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_responses_request_keeps_its_schema_and_instructions(layout, read):
    fields = {"instructions": "Be brief.", "text": {"format": {"type": "json_schema", **SCHEMA}}}
    rows = [LAYOUTS[layout]({"input": "Why?", "max_output_tokens": 9, **fields})]
    own = sent(read(rows, "target.api=responses"), "responses")
    assert own == [(fields | {"max_output_tokens": 9}, None)]
    assert sent(plan := read(rows)) == [({"response_format": FORMAT, "max_tokens": 9}, None)]
    assert [message["content"] for message in fed(plan)[0].steps[0].parts] == ["Be brief.", "Why?"]


def test_sglang_gets_a_schema_among_its_sampling_params(read):
    sampling = {"max_new_tokens": 9, "json_schema": '{"type":"object"}'}
    rows = [{"text": "Why?", "sampling_params": sampling}]
    rows += [{"prompt": "Why?", "output_tokens": 9, "response_format": FORMAT}]
    found = sent(read(rows, "target.api=sglang"), "sglang")
    assert found == [({"text": "Why?", "sampling_params": sampling}, None)] * 2


FIELDS = {
    "max_tokens": st.integers(1, 10**6),
    "temperature": st.floats(0, 2),
    "seed": st.integers(0, 2**63 - 1),
    "stop": st.lists(st.text("ab\n", min_size=1), min_size=1) | st.text("ab\n", min_size=1),
    "logprobs": st.booleans(),
    "response_format": st.just(FORMAT),
    "guided_choice": st.just(["yes", "no"]),
    "chat_template_kwargs": st.just({"enable_thinking": False}),
}


@settings(max_examples=60)
@given(st.fixed_dictionaries({}, optional=FIELDS), st.sampled_from(list(LAYOUTS)))
def test_any_request_is_sent_as_it_was_written(tmp_path_factory, fields, layout):
    path = tmp_path_factory.mktemp("any") / "a.jsonl"
    path.write_text(json.dumps(LAYOUTS[layout]({"messages": ASKED, **fields})))
    assert sent(plan_of(f"dataset.path={path}")) == [(fields, None)]


def test_extra_body_overrides_a_rows_cap_under_either_name(read):
    plan = read([{"prompt": "Why?", cap: 9} for cap in ("max_tokens", "max_completion_tokens")])
    assert sent(plan, extra_body={"max_tokens": 5}) == [({"max_tokens": 5}, None)] * 2


def test_embeddings_get_no_sampling_fields(read):
    plan = read([{"text": "Why?", "seed": 1, "max_tokens": 9}], "target.api=embeddings")
    assert sent(plan, "embeddings") == [({}, None)]


@pytest.mark.parametrize(
    "layout", [lambda body: {"body": body}, lambda body: body | {"continue_final_message": True}]
)
def test_a_request_that_begins_the_answer_is_sent_as_it_is(layout, read):
    messages = [*ASKED, {"role": "assistant", "content": "{"}]
    plan = read([layout({"messages": messages, "max_tokens": 200})])
    ((fields, length),) = sent(plan)
    assert (fields["max_tokens"], "ignore_eos" in fields, length) == (200, False, None)
    assert list(fed(plan)[0].steps[0].messages()) == messages


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        (
            {"prompt": "Why?", "n_predict": 6, "cache_salt": "s"},
            {"max_tokens": 6, "cache_salt": "s"},
        ),
        (
            {"messages": ASKED, "generationConfig": {"maxOutputTokens": 6, "topP": 0.5}},
            {"max_tokens": 6, "top_p": 0.5},
        ),
        ({"body": {"messages": ASKED, "functions": [SCHEMA]}}, {"functions": [SCHEMA]}),
        (
            {"body": {"messages": ASKED, "min_tokens": 40}, "usage": {"completion_tokens": 30}},
            {"min_tokens": 40, "max_tokens": 40, "ignore_eos": True},
        ),
    ],
)
def test_other_spellings_are_kept_too(row, fields, read):
    assert sent(read([row]))[0][0] == fields


def test_anthropics_system_blocks_keep_their_cache_control(read):
    system = [{"type": "text", "text": "A"}, {"type": "text", "text": "B", "cache_control": {}}]
    plan = read([{"params": {"system": system, "messages": ASKED}}], "target.api=messages")
    assert sent(plan, "messages")[0][0]["system"] == system
