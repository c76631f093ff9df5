"""Tools and the choice among them, in the shape that chat, Responses or Anthropic's API wants."""

import re
from typing import Any

from workers.dialects.query import Unsupported
from workers.model.target import Json

_APIS = ("chat", "responses", "messages")
_NO_PARAMETERS = {"type": "object", "properties": {}}
# The types of the tools that a provider defines, by the API that has them. Any other is an engine's.
_HOSTED = re.compile(
    r"(?P<messages>\w+_\d{8}|mcp_toolset|tool_search_tool_\w+)|(?P<none>(google|bedrock):.*)|"
    r"(?P<responses>(web_search|computer)\w*|(file|tool)_search|code_interpreter|image_generation|"
    r"mcp|(local_)?shell|apply_patch|namespace)"
)


def fit(api: str, fields: Json) -> list[str]:
    """Put the tools and the choice in `fields` in the API's shape. Gives the names of dropped tools."""
    if api not in _APIS:
        return []
    given = fields.get("tools")
    shaped = [_tool(api, tool) for tool in given or ()]
    gone = [tool for tool, kept in zip(given or (), shaped, strict=True) if kept is None]
    choice = fields.get("tool_choice")
    if gone and _must_call(gone, choice, only=not any(shaped)):
        raise Unsupported(f"a required call to the tool {gone[0]['type']}", field="tool_choice")
    if any(shaped):
        fields["tools"] = list(filter(None, shaped))
    elif given is not None:  # servers refuse an empty list, and a choice among no tools
        for name in ("tools", "tool_choice", "parallel_tool_calls"):
            fields.pop(name, None)
    if given is None or any(shaped):
        _fit_choice(api, fields)
    return [f"tools.{tool['type']}" for tool in gone]


def _must_call(gone: list[Json], given: Any, *, only: bool) -> bool:
    choice = given and chats_choice(given)
    if not isinstance(choice, dict):
        return only and choice == "required"
    name = choice["function"]["name"] if "function" in choice else choice.get("type")
    return any(name in (tool.get("name"), tool["type"]) for tool in gone)


def _tool(api: str, tool: Json) -> Json | None:
    kind = tool.get("type")
    if "function" in tool:
        function, home = tool["function"], "chat"
    elif "input_schema" in tool:
        function, home = tool | {"parameters": tool["input_schema"]}, "messages"
    elif kind in ("function", None):
        function, home = tool, "responses" if kind else ""
    elif kind == "custom":
        return _custom(api, tool)
    else:
        hosted = _HOSTED.fullmatch(str(kind))
        return tool if hosted is None or hosted.lastgroup == api else None
    if home == api and function.get("parameters"):
        return tool
    names = "name", "description", "strict", "defer_loading"
    about = {name: function[name] for name in names if function.get(name) is not None}
    schema = function.get("parameters") or _NO_PARAMETERS  # routers refuse a tool with none
    if api == "chat":
        return {"type": "function", "function": about | {"parameters": schema}}
    if api == "responses":
        return {"type": "function", **about, "parameters": schema}
    return about | {"input_schema": schema}


def _custom(api: str, tool: Json) -> Json:
    if api != ("chat" if "custom" in tool else "responses"):
        raise Unsupported("a custom tool in another API's form", field="tools")
    return tool


def _fit_choice(api: str, fields: Json) -> None:
    given = fields.get("tool_choice")
    if isinstance(given, dict) and "disable_parallel_tool_use" in given:
        fields["parallel_tool_calls"] = not given["disable_parallel_tool_use"]
    choice = given and chats_choice(given)
    if api == "messages":
        one_at_once = fields.pop("parallel_tool_calls", True) is False and choice != "none"
        choice = _anthropics_choice(choice or "auto") if choice or one_at_once else None
        choice = choice | {"disable_parallel_tool_use": True} if choice and one_at_once else choice
    elif api == "responses" and isinstance(choice, dict):
        choice = _flat(choice)
    if choice:
        fields["tool_choice"] = choice


def chats_choice(given: Any) -> Any:
    if isinstance(given, str):
        mode = given.lower().replace("any", "required")
        return mode if mode in ("auto", "none", "required") else _forced(given)
    kind = given.get("type") or next(iter(given))  # Converse names the kind by a key
    if kind in ("auto", "none", "any", "required"):
        return chats_choice(kind)
    if kind == "allowed_tools":
        allowed = given.get(kind) or given
        listed = list(map(chats_choice, allowed["tools"]))
        return {"type": kind, kind: {"mode": allowed["mode"], "tools": listed}}
    if kind not in ("function", "tool", "name", "custom"):
        return given
    named = given[kind] if isinstance(given.get(kind), dict) else given
    return _forced(named.get("name") or named["toolName"])


def _forced(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def _flat(choice: Json) -> Json:
    flat = (
        {"type": choice["type"], **choice[choice["type"]]} if choice["type"] in choice else choice
    )
    return flat | {"tools": list(map(_flat, flat["tools"]))} if "tools" in flat else flat


def _anthropics_choice(choice: Any) -> Json:
    if isinstance(choice, str):
        return {"type": choice.replace("required", "any")}
    if "function" not in choice:
        raise Unsupported(f"a tool_choice of the type {choice['type']}", field="tool_choice")
    return {"type": "tool", "name": choice["function"]["name"]}
