"""Finds the secrets in a scenario, and gives the scenario without them.

Any header or query value could be a secret, so the scenario is always written without them. But
blanking out `prod` wherever a server says it would spoil labels and answers. So only credentials,
known by their name or their look, are redacted everywhere. Other values that could be a key are
redacted in error messages, which is where servers echo a request.
"""

import os
import re
from dataclasses import asdict, dataclass, field
from typing import Any
from urllib.parse import unquote

import msgspec

from orchestrator.scenario.schema import Scenario, TargetKeys
from workers.model.target import MASK

_SECRET_NAME = re.compile(
    r"(^|[-_.])(api[-_]?key|key|token|secret|password|auth(orization)?)$", re.I
)
_CREDENTIAL_NAME = re.compile(r"key|token|secret|passw|auth|cookie|credential|sig|jwt|^code$", re.I)
_CREDENTIAL_VALUE = re.compile(
    r"(?i:bearer|basic|token) .+|sk-.+|.*(?=[a-zA-Z]*\d)[a-zA-Z\d]{16}.*"
)
_COULD_BE_A_KEY = re.compile(r"(?=.*\d)\S{8,}|\S{16,}")
_PLAIN_HEADERS = re.compile(r"accept.*|content-type|user-agent|host|anthropic-version", re.I)
_PLAIN_QUERY = re.compile(r"api-version|endpoint_override|scheme|region|allow_\w+")
_LOGIN = re.compile(r"^(\w+://|(?!\w+://))([^/?]*:(?!\d+/).*|[^/]*)@")  # a password may hold a /
_QUERY = re.compile(r"(?<=[?&])([^=&]+)=([^&]+)")
_FLAG_AND_VALUE = re.compile(r"""(-[\w-]+(?= )|[\w-]+(?==))([ =]+["']?)([^\s"'-][^\s"']*)""")
_URL_KEYS = ("url", "metrics_urls", "otlp_endpoint", "dir", "path", "address")
_SHORTEST = 4  # blanking out every "1" in a message would hide the message, not the secret


@dataclass
class _Found:
    credentials: set[str] = field(default_factory=set)
    possible: set[str] = field(default_factory=set)

    def add_named(self, name: str, value: str) -> None:
        if _CREDENTIAL_NAME.search(name) or _CREDENTIAL_VALUE.fullmatch(value):
            self.credentials |= {value, value.rpartition(" ")[2]}  # the token in "Bearer token" too
        elif _COULD_BE_A_KEY.fullmatch(value):
            self.possible.add(value)


def masked(scenario: Scenario) -> Scenario:
    """As it is written to a result's folder, and read back."""
    written = msgspec.json.encode(_mask(asdict(scenario), "", _Found()))
    return msgspec.json.decode(written, type=Scenario)


def masked_setting(key: str, value: Any) -> Any:
    return _mask(value, key, _Found())


def mask_url(url: str) -> str:
    return _mask_url(url, _Found())


def secrets_of(scenario: Scenario, *, only_credentials: bool = False) -> list[str]:
    """The secrets that the scenario holds or names, for redacting what servers say."""
    found = _Found({os.environ.get(scenario.target.api_key_env, "").strip()})
    _mask(asdict(scenario), "", found)
    secrets = found.credentials if only_credentials else found.credentials | found.possible
    secrets |= {unquote(secret) for secret in secrets}
    return sorted(secret for secret in secrets if len(secret) >= _SHORTEST)


def _mask(value: Any, path: str, found: _Found) -> Any:
    name = path.rpartition(".")[2]
    if isinstance(value, dict):
        return {key: _mask(item, f"{path}.{key}", found) for key, item in value.items()}
    if isinstance(value, list):
        if name in ("args", "command") and all(
            isinstance(each, str | int | float) for each in value
        ):
            return _mask_arguments([str(item) for item in value], found)
        return [_mask(item, path, found) for item in value]
    if not isinstance(value, str):
        return value
    in_headers = ".headers." in f".{path}" and not _PLAIN_HEADERS.fullmatch(name)
    if in_headers or _SECRET_NAME.search(name):
        found.add_named(name, value)
        return MASK
    if name == "api_key_env" and value not in (TargetKeys.api_key_env, *os.environ):
        return MASK  # people put the key itself here
    is_url = name in _URL_KEYS or re.match(r"\w+://\S+$", value)
    return _mask_url(value, found) if is_url else value


def _mask_url(url: str, found: _Found) -> str:
    def login(match: re.Match[str]) -> str:
        found.credentials.add(match[2].partition(":")[2] or match[2])
        return f"{match[1] or ''}{MASK}@"

    def query(match: re.Match[str]) -> str:
        if _PLAIN_QUERY.fullmatch(match[1]):
            return match[0]
        found.add_named(match[1], match[2])
        return f"{match[1]}={MASK}"

    return _QUERY.sub(query, _LOGIN.sub(login, url))


def _mask_arguments(arguments: list[str], found: _Found) -> list[str]:
    def within(match: re.Match[str]) -> str:
        """In an argument that is itself a command line, as after `bash -c`."""
        if not _SECRET_NAME.search(match[1]):
            return match[0]
        found.credentials.add(match[3])
        return f"{match[1]}{match[2]}{MASK}"

    shown, after_secret_flag = [], False
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if after_secret_flag and not argument.startswith("--"):  # vLLM's --api-key takes several
            found.credentials.add(argument)
            shown.append(MASK)
        elif equals and " " not in flag and _SECRET_NAME.search(flag):
            found.credentials.add(value)
            shown.append(f"{flag}={MASK}")
        else:
            after_secret_flag = flag.startswith("-") and bool(_SECRET_NAME.search(flag))
            argument = _FLAG_AND_VALUE.sub(within, argument)
            shown.append(_mask_url(argument, found) if "://" in argument else argument)
    return shown
