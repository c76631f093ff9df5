"""How a chain's step uses earlier ones: its prompt is a text with `{NAME.answer}` and the like in it."""

import re
from collections.abc import Mapping

OWN_PROMPT = "prompt"
PLACEHOLDER = re.compile(r"\{(prompt|[\w.-]+\.(?:prompt|answer))\}")


def filled(template: str, texts: Mapping[str, str]) -> str:
    """In one pass, so that braces in an answer stay as they are."""
    return PLACEHOLDER.sub(lambda found: texts[found[1]], template)
