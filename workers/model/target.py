"""The server under test, as a client needs to know it."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

Json = dict[str, Any]
SIMULATOR = "tokenstorm-simulator"  # the Server header that marks results as simulated


class Endpoint(Struct, frozen=True):
    url: str
    label: str  # the URL with its secrets masked, for records and messages
    headers: dict[str, str] = {}
    proxy: str | None = None


class Limits(Struct, frozen=True):
    connect_s: float = 10
    first_token_s: float = 600
    idle_s: float = 120
    total_s: float = 3600
    response_bytes: int = 128 << 20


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
    credentials: list[str] = []  # those of them that are redacted in answers and labels too


MASK = "***"


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text
