"""Finds the secrets in a scenario, and gives the scenario without them."""

import os
import re
from dataclasses import asdict
from typing import Any
from urllib.parse import unquote

from orchestrator.scenario.schema import Scenario, Target
from workers.secrets import MASK

_SECRET_NAME = re.compile(
    r"(^|[-_.])(api[-_]?key|key|token|secret|password|auth|authorization)$", re.I
)
_PLAIN_HEADERS = re.compile(r"accept.*|content-type|user-agent|host|anthropic-version", re.I)
_PLAIN_QUERY = re.compile(r"api-version|endpoint_override|scheme|region|allow_\w+")
_LOGIN = re.compile(
    r"^(\w+://|(?!\w+://))([^/?]*:(?!\d+/).*|[^/]*)@"
)  # a password may hold a slash
_QUERY = re.compile(r"(?<=[?&])([^=&]+)=([^&]+)")
_FLAG_AND_VALUE = re.compile(r"""(-[\w-]+(?= )|[\w-]+(?==))([ =]+["']?)([^\s"'-][^\s"']*)""")
_URL_KEYS = ("url", "metrics_urls", "otlp_endpoint", "dir", "path", "address")
_SHORTEST = 4  # blanking out every "1" in a message would hide the message, not the secret


def masked(scenario: Scenario) -> dict[str, Any]:
    return dict(_mask(asdict(scenario), "", set()))


def masked_setting(key: str, value: Any) -> Any:
    return _mask(value, key, set())


def mask_url(url: str) -> str:
    return _mask_url(url, set())


def secrets_of(scenario: Scenario) -> list[str]:
    """Every secret that the scenario holds or names, for redacting what servers say."""
    found = {os.environ.get(scenario.target.api_key_env, "").strip()}
    _mask(asdict(scenario), "", found)
    found |= {unquote(secret) for secret in found}
    return sorted(secret for secret in found if len(secret) >= _SHORTEST)


def _mask(value: Any, path: str, found: set[str]) -> Any:
    parent, _, name = path.rpartition(".")
    if isinstance(value, dict):
        return {key: _mask(item, f"{path}.{key}", found) for key, item in value.items()}
    if isinstance(value, list):
        if name in ("args", "command") and all(
            isinstance(item, str | int | float) for item in value
        ):
            return _mask_arguments([str(item) for item in value], found)
        return [_mask(item, path, found) for item in value]
    if not isinstance(value, str):
        return value
    if (parent.endswith("headers") and not _PLAIN_HEADERS.fullmatch(name)) or _SECRET_NAME.search(
        name
    ):
        found |= {value, value.rpartition(" ")[2]}  # the token in "Bearer token" too
        return MASK
    if name == "api_key_env" and value not in (Target.api_key_env, *os.environ):
        return MASK  # people put the key itself here
    is_url = name in _URL_KEYS or re.match(r"\w+://\S+$", value)
    return _mask_url(value, found) if is_url else value


def _mask_url(url: str, found: set[str]) -> str:
    def login(match: re.Match[str]) -> str:
        found.add(match[2].partition(":")[2] or match[2])
        return f"{match[1] or ''}{MASK}@"

    def query(match: re.Match[str]) -> str:
        if _PLAIN_QUERY.fullmatch(match[1]):
            return match[0]
        found.add(match[2])
        return f"{match[1]}={MASK}"

    return _QUERY.sub(query, _LOGIN.sub(login, url))


def _mask_arguments(arguments: list[str], found: set[str]) -> list[str]:
    def within(match: re.Match[str]) -> str:
        """In an argument that is itself a command line, as after `bash -c`."""
        if not _SECRET_NAME.search(match[1]):
            return match[0]
        found.add(match[3])
        return f"{match[1]}{match[2]}{MASK}"

    shown, after_secret_flag = [], False
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if after_secret_flag and not argument.startswith("--"):  # vLLM's --api-key takes several
            found.add(argument)
            shown.append(MASK)
        elif equals and " " not in flag and _SECRET_NAME.search(flag):
            found.add(value)
            shown.append(f"{flag}={MASK}")
        else:
            after_secret_flag = flag.startswith("-") and bool(_SECRET_NAME.search(flag))
            argument = _FLAG_AND_VALUE.sub(within, argument)
            shown.append(_mask_url(argument, found) if "://" in argument else argument)
    return shown
