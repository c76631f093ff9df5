"""The server under test, as a client needs to know it."""

import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

Json = dict[str, Any]
SIMULATOR = "tokenstorm-simulator"  # the Server header that marks results as simulated


class Endpoint(Struct, frozen=True):
    url: str
    label: str  # the URL with its secrets masked, for records and messages
    headers: dict[str, str] = {}
    proxy: str | None = None
    headers_after_401: dict[str, str] = {}  # a key that is held back until the server asks for one

    def renewed(self, keys: Mapping[str, str]) -> "Endpoint":
        """`keys` has the key that now stands for each that target.api_key_command once gave."""
        values = {**keys} | {f"Bearer {old}": f"Bearer {new}" for old, new in keys.items()}
        return replace(self, headers={k: values.get(v, v) for k, v in self.headers.items()})


class Limits(Struct, frozen=True):
    connect_s: float = 10
    first_token_s: float = 600
    idle_s: float = 120
    total_s: float = 3600
    response_bytes: int = 128 << 20
    probe_s: float = 20  # for a request of ours before the load


class Target(Struct, frozen=True):
    """Where requests go and what they say, as settled by the probe."""

    endpoints: list[Endpoint]
    api: str = "chat"
    stream: bool = True
    n: int = 1
    ignore_eos: bool | None = None  # None: on wherever a request has an output length
    include_usage: bool = True
    length_field: str = "max_tokens"
    min_tokens: bool = False
    documents_field: str = "documents"
    session_headers: list[str] = []
    extra_body: Json = {}
    keepalive: bool = True
    group_by_header: str | None = None
    ca_pem: str | None = None
    identity_pem: str | None = None  # our own certificate and key, for mutual TLS
    insecure: bool = False
    limits: Limits = Limits()
    secrets: list[str] = []  # redacted in error messages
    credentials: list[str] = []  # the secrets that are also redacted in answers and labels
    renews_key: bool = False


MASK = "***"
_WORD_CHARS = 8  # a shorter secret may be part of an ordinary word, so it must stand alone
_START_CHARS = 16  # of a long secret, by which we know an echo that is cut off or in another case
_ESCAPES = {" ": r"\+", "\n": r"\\+n", "\t": r"\\+t", "&": "&amp;", '"': "&quot;"}
_ESCAPES |= {"<": "&lt;", ">": "&gt;"}


def redact(text: str, secrets: Sequence[str]) -> str:
    """Mask each secret, as it is or in base64, with any of its characters escaped."""
    if not secrets:
        return text
    for secret in sorted(secrets, key=len, reverse=True):
        for form, unescaped_part in _forms(secret):
            # Compiling every pattern would delay a client's sends.
            if len(form) <= len(text) and unescaped_part in text:
                text = _pattern(form).sub(MASK, text)
    for start in (secret[:_START_CHARS] for secret in secrets if len(secret) > _START_CHARS + 4):
        if len(start) <= len(text) and " " not in start and start.lower() in text.lower():
            text = re.sub(rf"(?i){re.escape(start)}[\w+/=-]*", MASK, text)
    return text


@lru_cache(4096)
def _forms(secret: str) -> list[tuple[str, str]]:
    """The secret and its base64 forms, each with its longest part that no escaping changes."""
    forms, raw = [secret], secret.encode(errors="replace")
    for offset in range(3):  # where it starts within a group of three bytes
        encoded = b64encode(bytes(offset) + raw).decode()
        own = encoded[(0, 2, 3)[offset] : (offset + len(raw)) * 4 // 3]  # without shared characters
        if len(own) >= _WORD_CHARS:
            forms += [own, own.replace("+", "-").replace("/", "_")]
    return [(form, max(re.split("[^a-zA-Z0-9]", form), key=len)) for form in dict.fromkeys(forms)]


@lru_cache(4096)
def _pattern(form: str) -> re.Pattern[str]:
    pattern = re.sub("[^a-zA-Z0-9]", lambda match: _spellings(match[0]), form)
    if len(form) < _WORD_CHARS:  # an escape such as %20 or \n may come just before it
        pattern = rf"(?:(?<![a-zA-Z0-9])|(?<=%..)|(?<=\\.)){pattern}(?![a-zA-Z0-9])"
    return re.compile(pattern)


def _spellings(character: str) -> str:
    """A pattern for it as it is, and as URLs, JSON and HTML write it."""
    code = ord(character)
    in_url = "".join(f"%(?:25)?{byte:02x}" for byte in character.encode(errors="replace"))
    ways = [in_url, rf"\\+u{code:04x}", f"&#x0*{code:x};", f"&#0*{code};", _ESCAPES.get(character)]
    return rf"(?:(?i:{'|'.join(filter(None, ways))})|\\{{0,7}}{re.escape(character)})"
