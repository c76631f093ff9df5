"""What one request asks for, before a dialect words it."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from workers.model.target import Json, Target

Count = Annotated[int, Meta(ge=0, lt=2**31)]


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
    """Something in a request that an API has no place for."""


def text_of(content: Any) -> str:
    """The text in a message's content, which is a string or a list of typed parts."""
    if isinstance(content, list):
        return "".join(text_of(part) for part in content)
    if isinstance(content, dict):
        return text_of(content.get("text"))
    return content if isinstance(content, str) else ""


def is_text(part: Any) -> bool:
    return isinstance(part, str) or isinstance(part.get("text"), str)


def image_url(part: Json) -> str:
    given = part["image_url"]
    return str(given["url"] if isinstance(given, dict) else given)
