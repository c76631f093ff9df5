"""The request fields in a row, such as its temperature and its cap, and the usage that it logged.

A whole request is sent with all of its fields. In any other row, request fields stand among a
dataset's own columns, so we take only those whose name and type we know.
"""

from typing import Any

from orchestrator.readers.cells import from_json, number, token_count
from orchestrator.readers.field_names import cells_of, plain
from workers.model.session import CAPS
from workers.model.target import Json

# As in OpenAI's batches, AIPerf's files, logs and Anthropic's batches.
_WHOLE_REQUESTS = ("body", "payload", "request", "request_body", "params")
_SET_BY_US = {"model", "stream", "streamoptions", "n", "messages", "prompt", "input", "system"}
_NAMES_BY_TYPE: dict[Any, str] = {
    float: "temperature top_p min_p presence_penalty frequency_penalty repetition_penalty",
    int: "top_k seed top_logprobs min_tokens",
    bool: "parallel_tool_calls ignore_eos continue_final_message add_generation_prompt",
    bool | int: "logprobs",
    str: "reasoning_effort grammar ebnf guided_regex guided_grammar cache_salt service_tier "
    "prompt_cache_key",
    list: "stop_sequences stop_token_ids guided_choice",
    str | list: "stop",
    str | dict: "tool_choice response_format json_schema guided_json structural_tag",
    dict: "text reasoning thinking logit_bias chat_template_kwargs structured_outputs "
    "output_config output_format sampling_params nvext",
}
_FIELDS = {plain(n): (n, kind) for kind, names in _NAMES_BY_TYPE.items() for n in names.split()}
# Datasets use these names too, so such an object must have one of the API's keys.
_KEYS_OF = {"text": {"format", "verbosity"}, "reasoning": {"effort", "summary"}}
_KEYS_OF |= {"thinking": {"type"}, "output_format": {"type"}}
_CAPS = {plain(name): name for name in CAPS}
_HOLD_CAPS = ("model_parameters", "parameters", "sampling_params", "generationConfig")
# Where logs keep the response's usage, and what they call its count of output tokens.
_USAGE_PARENTS = {"usage", "usagemetadata", "usageobject", "metainfo", "metadata", "message"}
_USAGE_PARENTS |= {"response", "responsebody", "body", "result", "output", "completion"}
_USAGE_COUNTS = ("completiontokens", "outputtokens", "candidatestokencount")


def whole_request(row: Json) -> str | None:
    """The column that holds a whole request, if there is one."""
    asks = {"messages", "prompt", "input"}
    return next((n for n in _WHOLE_REQUESTS if n in row and _object(row[n]).keys() & asks), None)


def split_request(row: Json, named: set[str], *, generates: bool = True) -> tuple[Json, Json]:
    """The columns to read, with those of any whole request among them, and the fields to send.

    `named` has the plain names of the columns that hold something else, such as a length.
    """
    if name := whole_request(row):
        inner = _object(row[name])
        row = {k: v for k, v in row.items() if k != name} | inner
        skipped = _SET_BY_US | named | {"tools", "extrabody", *_CAPS}
        fields = {k: v for k, v in inner.items() if plain(k) not in skipped}
    elif not generates:  # embeddings and reranking have none of the fields that we know
        fields = {}
    else:
        logged = _object(row.get("model_parameters") or row.get("generationConfig")) | row
        fields = _known_fields({k: v for k, v in logged.items() if plain(k) not in named})
        if "messages" in row and row.get("regex"):  # beside a prompt, it is more likely the answer
            fields["regex"] = row["regex"]
        if "inputs" in row and _object(row.get("parameters")):  # TGI's
            fields["parameters"] = _object(row["parameters"])
        if "input" in row and isinstance(row.get("instructions"), str):  # the Responses API's
            fields["instructions"] = row["instructions"]
    fields |= _object(row.get("extra")) if "session_id" in row else {}  # AIPerf's
    fields |= _object(row.get("extra_body")) | _caps(row, named)
    if isinstance(fields.get("text"), dict):  # the Responses API's options, and no prompt
        row = {k: v for k, v in row.items() if k != "text"}
    for name in fields.keys() & {"parameters", "sampling_params"}:
        fields[name] = {k: v for k, v in _object(fields[name]).items() if k not in (*CAPS, "n")}
    return row, fields


def _known_fields(row: Json) -> Json:
    """The request fields among a row's columns. A table's cells are text, so they are parsed."""
    fields = {}
    for column, cell in row.items():
        if plain(column) not in _FIELDS or cell in (None, "", []):
            continue
        name, kind = _FIELDS[plain(column)]
        value = from_json(cell.lower() if kind is bool and isinstance(cell, str) else cell)
        if kind is float or (kind is int and type(value) is not int):
            found = number(cell, strict=False)
            value = found if found is None else kind(found)
        if not isinstance(value, kind):
            value = cell  # such as the stop sequence "1"
        if isinstance(value, kind) and (name not in _KEYS_OF or value.keys() & _KEYS_OF[name]):
            fields[name] = value
    return fields


def _caps(row: Json, named: set[str]) -> Json:
    nested = (_object(row.get(name)) for name in _HOLD_CAPS)
    cells = cells_of({k: v for fields in (*nested, row) for k, v in fields.items()})
    given = {name: cells[c] for c, name in _CAPS.items() if c in cells and c not in named}
    unset = ("-1", "0", "inf", "None", "null")
    return {name: token_count(name, cap) for name, cap in given.items() if str(cap) not in unset}


def logged_output_tokens(row: Json) -> int | None:
    """How many tokens were really generated, if the row holds the response's usage."""
    for name, value in row.items():
        if plain(name) in _USAGE_PARENTS and (inner := _object(value)):
            cells = cells_of(inner)
            count = next((cells[each] for each in _USAGE_COUNTS if each in cells), None)
            if tokens := token_count("the usage", count) or logged_output_tokens(inner):
                return tokens
    return None


def _object(cell: Any) -> Json:
    """The object that a cell is, or holds as JSON, or else an empty one."""
    value = from_json(cell) if isinstance(cell, str) and cell.lstrip().startswith("{") else cell
    return value if isinstance(value, dict) else {}
