"""How the releases up to format 2 masked a scenario. Their folders hold what this gives."""

import os
import re
from dataclasses import asdict
from typing import Any

import msgspec

from orchestrator.scenario.schema import Scenario
from workers.model.target import MASK

_SECRET_NAME = re.compile(
    r"(^|[-_.])(api[-_]?key|key|token|secret|password|auth(orization)?)$", re.I
)
_PLAIN_HEADERS = re.compile(r"accept.*|content-type|user-agent|host|anthropic-version", re.I)
_PLAIN_QUERY = re.compile(r"api-version|endpoint_override|scheme|region|allow_\w+")
_LOGIN = re.compile(r"^(\w+://|(?!\w+://))([^/?]*:(?!\d+/).*|[^/]*)@")  # a password may hold a /
_QUERY = re.compile(r"(?<=[?&])([^=&]+)=([^&]+)")
_FLAG_AND_VALUE = re.compile(r"""(-[\w-]+(?= )|[\w-]+(?==))([ =]+["']?)([^\s"'-][^\s"']*)""")
_URL_KEYS = ("url", "metrics_urls", "otlp_endpoint", "dir", "path", "address")


def masked(scenario: Scenario) -> Scenario:
    """As it is written to a result's folder, and read back."""
    written = msgspec.json.encode(_mask(asdict(scenario), ""))
    return msgspec.json.decode(written, type=Scenario)


def _mask(value: Any, path: str) -> Any:
    name = path.rpartition(".")[2]
    if isinstance(value, dict):
        return {key: _mask(item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, list):
        if name in ("args", "command") and all(
            isinstance(each, str | int | float) for each in value
        ):
            return _mask_arguments([str(item) for item in value])
        return [_mask(item, path) for item in value]
    if not isinstance(value, str):
        return value
    in_headers = ".headers." in f".{path}" and not _PLAIN_HEADERS.fullmatch(name)
    if in_headers or _SECRET_NAME.search(name):
        return MASK
    if name == "api_key_env" and value not in ("OPENAI_API_KEY", *os.environ):
        return MASK  # people put the key itself here
    is_url = name in _URL_KEYS or re.match(r"\w+://\S+$", value)
    return _mask_url(value) if is_url else value


def _mask_url(url: str) -> str:
    def login(match: re.Match[str]) -> str:
        return f"{match[1] or ''}{MASK}@"

    def query(match: re.Match[str]) -> str:
        if _PLAIN_QUERY.fullmatch(match[1]):
            return match[0]
        return f"{match[1]}={MASK}"

    return _QUERY.sub(query, _LOGIN.sub(login, url))


def _mask_arguments(arguments: list[str]) -> list[str]:
    def within(match: re.Match[str]) -> str:
        """In an argument that is itself a command line, as after `bash -c`."""
        if not _SECRET_NAME.search(match[1]):
            return match[0]
        return f"{match[1]}{match[2]}{MASK}"

    shown, after_secret_flag = [], False
    for argument in arguments:
        flag, equals, _ = argument.partition("=")
        if after_secret_flag and not argument.startswith("--"):  # vLLM's --api-key takes several
            shown.append(MASK)
        elif equals and " " not in flag and _SECRET_NAME.search(flag):
            shown.append(f"{flag}={MASK}")
        else:
            after_secret_flag = flag.startswith("-") and bool(_SECRET_NAME.search(flag))
            argument = _FLAG_AND_VALUE.sub(within, argument)
            shown.append(_mask_url(argument) if "://" in argument else argument)
    return shown
