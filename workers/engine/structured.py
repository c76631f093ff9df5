"""The simulator's JSON and tool calls: the least value that fits a schema, or a spoiled one."""

import math
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from workers.model.target import Json

_CHARS_A_TOKEN, _MOST_DEPTH, _MOST_SIZE = 4, 12, 100_000


class Form(Struct, frozen=True):
    text: str  # JSON
    tool: str | None = None  # whose arguments it is
    least_tokens: int = 0  # with fewer it is cut off

    def pieces(self, tokens: int) -> list[str]:
        """Its tokens. Too few cut it off, and too many are spaces at its end."""
        text = self.text.ljust(tokens)
        if tokens < self.least_tokens:
            text = text[: tokens * _CHARS_A_TOKEN]
        return [
            text[n * len(text) // tokens : (n + 1) * len(text) // tokens] for n in range(tokens)
        ]

    def spoiled(self, serial: int) -> "Form":
        """In turn: broken JSON, an array for an object, and a tool that was not offered."""
        if serial % 3 == 1 and self.text.startswith("{"):
            return replace(self, text=f"[{self.text}]")
        if serial % 3 == 2 and self.tool is not None:
            return replace(self, tool=f"not_{self.tool}")
        return replace(self, text=f"{self.text},")


def form_of(wanted: Any, tools: Any, choice: Any, *, after_result: bool) -> Form | None:
    """With tools it calls the first, unless it has just been given a result or is told otherwise."""
    try:
        functions = [tool["function"] for tool in tools or () if "function" in tool]
        named = choice.get("function", {}).get("name") if isinstance(choice, dict) else None
        if functions and choice != "none" and (named or choice == "required" or not after_result):
            function = next((each for each in functions if each["name"] == named), functions[0])
            return _form(function.get("parameters"), str(function["name"]))
        if wanted and wanted.get("type") in ("json_object", "json_schema"):
            return _form((wanted.get("json_schema") or wanted).get("schema"), None)
    except (AttributeError, LookupError, TypeError, ArithmeticError, ValueError):
        raise ValueError("its response_format, tools or tool_choice cannot be read") from None
    return None


def _form(schema: Json | None, tool: str | None) -> Form:
    text = msgspec.json.encode(_Example(schema).of(schema or {}, 0)).decode()
    return Form(text, tool, math.ceil(len(text) / _CHARS_A_TOKEN))


class _Example:
    """It knows no `pattern`, and none of the rules that join one field to another."""

    def __init__(self, root: Any) -> None:
        self._root, self._room = root, _MOST_SIZE

    def of(self, schema: Any, depth: int) -> Any:
        self._take(1)
        if not isinstance(schema, dict) or depth > _MOST_DEPTH:
            return None
        if str(schema.get("$ref")).startswith("#"):
            target = self._root
            for name in schema["$ref"].split("/")[1:]:
                target = target[name]
            return self.of(target, depth + 1)
        if "const" in schema or schema.get("enum"):
            return schema["const"] if "const" in schema else schema["enum"][0]
        if ways := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            return self.of({"type": "null"} if {"type": "null"} in ways else ways[0], depth + 1)
        kind = schema.get("type", "object")
        kind = kind[-1] if isinstance(kind, list) else kind
        if kind == "object":
            known = schema.get("properties", {})
            return {
                name: self.of(known.get(name), depth + 1) for name in schema.get("required", ())
            }
        if kind == "array":
            first = schema.get("prefixItems", [])
            more = [schema.get("items")] * self._take(schema.get("minItems", 0) - len(first))
            return [self.of(each, depth + 1) for each in (*first, *more)]
        if kind == "string":
            return "storm".ljust(self._take(schema.get("minLength", 0)), "s")[
                : schema.get("maxLength")
            ]
        if kind in ("integer", "number"):
            return _number(schema, whole=kind == "integer")
        return True if kind == "boolean" else None

    def _take(self, size: int) -> int:
        self._room -= max(0, size)
        if self._room < 0:
            raise ValueError
        return size


def _number(schema: Json, *, whole: bool) -> float:
    low = schema.get("minimum", schema.get("exclusiveMinimum"))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    if low is None or high is None:
        middle: float = low + 1 if low is not None else high - 1 if high is not None else 1
    else:
        middle = (low + high) / 2
    return math.floor(middle + 0.5 * ("exclusiveMinimum" in schema)) if whole else middle
