"""What one request asks for, before it is put in an API's format."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct, json

from workers.model.target import Json, Target

Count = Annotated[int, Meta(ge=0, lt=2**31)]
# Request fields that constrain an answer, or let the model end it with a tool call.
_GRAMMARS = re.compile(
    r"(response_|output_)?format|tools|functions|structured_outputs|structural_tag|json_schema|"
    r"grammar|regex|ebnf|guided_(?!decoding_backend|whitespace_pattern)\w+"
)
_NESTED_FIELDS = ("text", "output_config", "sampling_params", "parameters", "nvext")


class Query(Struct, frozen=True):
    model: str | None
    messages: list[Json]
    output_tokens: int | None

    @property
    def text(self) -> str:
        """The messages as one prompt, for APIs that have no roles."""
        return "\n\n".join([text_of(message.get("content")) for message in self.messages])

    def ignore_eos(self, target: Target) -> bool | None:
        """True, or None to leave the field out."""
        wanted = self.output_tokens is not None if target.ignore_eos is None else target.ignore_eos
        return wanted or None


class Unsupported(ValueError):
    """Something in a request that an API has no place for. With `by_any`, no API would do."""

    def __init__(self, what: str, *, field: str | None = None, by_any: bool = False) -> None:
        super().__init__(what)
        self.field, self.by_any = field, by_any  # `field` is the row's request field, if it is one


def merged(base: Json, extra: Json) -> Json:
    """`base` with `extra` laid over it, at every depth. A null removes its field."""
    found = {key: value for key, value in base.items() if value is not None}
    for key, value in extra.items():
        if value is None:
            found.pop(key, None)
        elif isinstance(value, dict) and isinstance(found.get(key), dict):
            found[key] = merged(found[key], value)
        else:
            found[key] = value
    return found


def laid_over(base: Json, extra: Json) -> Json:
    """Like `merged`, for two sets of fields that are yet to go over a body. So nulls are kept."""
    both = {key for key in base.keys() & extra if type(base[key]) is type(extra[key]) is dict}
    return base | extra | {key: laid_over(base[key], extra[key]) for key in both}


def has_grammar(fields: Json) -> bool:
    """Whether a schema, a grammar or tools decide where the answer to a request ends."""
    for name, value in fields.items():
        if name in _NESTED_FIELDS and isinstance(value, dict) and has_grammar(value):
            return True
        plain_text = isinstance(value, dict) and value.get("type") == "text"
        if _GRAMMARS.fullmatch(name) and value not in (None, False, "", []) and not plain_text:
            return True
    return False


def text_of(content: Any) -> str:
    """The text in a message's content, which is a string or a list of typed parts."""
    if isinstance(content, list):
        return "".join(text_of(part) for part in content)
    if isinstance(content, dict):
        return text_of(content.get("text"))
    return content if isinstance(content, str) else ""


def arguments_text(arguments: Any) -> str:
    """A tool call's, which some APIs and servers give as an object."""
    return arguments or "" if isinstance(arguments, str | None) else json.encode(arguments).decode()


def is_text(part: Any) -> bool:
    return isinstance(part, str) or isinstance(part.get("text"), str)


def image_url(part: Json) -> str:
    given = part["image_url"]
    return str(given["url"] if isinstance(given, dict) else given)
