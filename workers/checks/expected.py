"""What a request asks of its answer's form: JSON, a schema, or calls of certain tools."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jsonschema_rs

from workers.dialects import request_body
from workers.dialects.fields.common import SPELLINGS
from workers.dialects.fields.tools import chats_choice
from workers.dialects.query import Query
from workers.model.target import Json, Target

# A schema that names no draft is most often of the first, but older generators write the others.
_DRAFTS: tuple[Any, ...] = (
    jsonschema_rs.validator_for,
    jsonschema_rs.Draft7Validator,
    jsonschema_rs.Draft4Validator,
)


class Schema:
    """A reference to another document makes it unusable, since nothing is fetched."""

    def __init__(self, schema: Any) -> None:
        self._validator: Any = None
        for draft in _DRAFTS if isinstance(schema, dict | bool) else ():
            with suppress(ValueError, jsonschema_rs.ReferencingError):
                self._validator = draft(schema, validate_formats=False, offline=True)
                break

    @property
    def is_usable(self) -> bool:
        return self._validator is not None

    def broken_rule(self, value: Any) -> str | None:
        """As a path within the schema, which holds no text of the answer."""
        if self._validator is None or self._validator.is_valid(value):
            return None
        return "/".join(map(str, next(self._validator.iter_errors(value)).schema_path))


@dataclass(frozen=True)
class Expected:
    text: Schema | None = None  # if the text must be JSON
    has_tools: bool = False
    functions: dict[str, Schema] = field(default_factory=dict)  # that may be called
    must_call: bool = False
    most_calls: int | None = None

    def __bool__(self) -> bool:
        return self.text is not None or self.has_tools


def expected_of(api: str, row_fields: Json | None, extra_body: Json) -> Expected:
    """It goes by the body as it was sent, in whichever API's spelling."""
    body = request_body(Query(None, [], None), Target([], api, extra_body=extra_body), row_fields)
    common = dict(body)
    for name, value in body.items():
        if (spelling := SPELLINGS.get(name)) and isinstance(value, spelling.kind):
            common |= spelling.read(value)
    text = _text_schema(common.get("response_format"))
    if not (tools := common.get("tools")):
        return Expected(text)
    choice = common.get("tool_choice") or "auto"
    one = common.get("parallel_tool_calls") is False or (
        isinstance(choice, dict) and choice.get("disable_parallel_tool_use")
    )
    mode, allowed = _mode_and_names(chats_choice(choice))
    described = (tool.get("function") or tool for tool in tools)
    functions = {
        each["name"]: Schema(each.get("parameters") or each.get("input_schema") or {})
        for each in described
        if "name" in each and (allowed is None or each["name"] in allowed)
    }
    return Expected(
        text, True, functions, mode == "required", 0 if mode == "none" else 1 if one else None
    )


def _text_schema(wanted: Any) -> Schema | None:
    if not isinstance(wanted, dict) or wanted.get("type") not in ("json_object", "json_schema"):
        return None
    # llama.cpp also takes the schema beside the type.
    schema = (wanted.get("json_schema") or {}).get("schema", wanted.get("schema"))
    if schema is None:
        schema = {"type": "object"} if wanted["type"] == "json_object" else {}
    return Schema(schema)


def _mode_and_names(choice: Any) -> tuple[str, list[str] | None]:
    if isinstance(choice, str):
        return choice, None
    listed = choice.get("allowed_tools") or {"mode": "required", "tools": [choice]}
    return listed["mode"], [
        each["function"]["name"] for each in listed["tools"] if "function" in each
    ]
