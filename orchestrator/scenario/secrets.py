"""Masks the secrets in a scenario, and lists them so that they can be redacted from other text.

Headers, request and event bodies, environment variables and commands can hold anything. There we
keep what harmless.py knows to be harmless, and mask the rest. In the scenario's other keys, and in
swept values, we mask what looks secret. A masked scenario is unchanged by masking it again.

Most masked values are no secrets, and redacting `prod` wherever a server says it would spoil labels
and answers. So only values that look secret are redacted everywhere. Others that could be a key are
redacted in error messages and logs, which is where servers echo what they were given.
"""

import hashlib
import json
import os
import re
import shlex
from base64 import b64decode
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any
from urllib.parse import unquote

import msgspec

from orchestrator.scenario import harmless
from orchestrator.scenario.harmless import CREDENTIAL_NAME, SECRET_NAME, looks_like_key
from orchestrator.scenario.keys import leaves
from orchestrator.scenario.schema import USUAL_KEY_ENV, Scenario
from workers.model.target import MASK

_FREE_FORM = re.compile(
    r"(target\.(extra_body|headers)|serve\.(env|(\w+\.)?(args|flags))|(serve\.)?command|events\.body|request)\b"
)
_SWEEP = re.compile(r"sweep\.(grid|variants\..+?(?=\.(target|serve|events|dataset)\b))\.")
_OF_A_TENANT = re.compile(
    r"dataset\.mix\..+?\.(?=(headers|extra_body|api_key_env|api_key_command)\b)"
)
_WEB_KEYS, _LOCATION_KEYS = ("url", "metrics_urls", "otlp_endpoint"), ("dir", "path", "address")
_URL = re.compile(r"\w+://\S+$")
_LOGIN = re.compile(r"^(\w+://|(?!\w+://))([^/?]*:(?!\d+/).*|[^/]*)@")  # a password may hold a /
_QUERY = re.compile(r"(?<=[?&])([^=&]+)=([^&]+)")
_URL_PART = re.compile(r"(?<=[^/][/?&#])[^/?&#]+")
# These flags are masked first, and other secrets after URLs. Saved folders were masked in that order.
_KEY_FLAG = re.compile(r"(^|[-_.])(api[-_]?key|key|token|secret|password|auth(orization)?)$", re.I)
_FLAG_AND_VALUE = re.compile(r"""(-[\w-]+(?= )|[\w-]+(?==))([ =]+["']?)([^\s"'-][^\s"']*)""")
_NAME_AND_VALUE = re.compile(r"""(?<![\w-])(?=([\w-]+)["']?\s?[=:]\s?["']?([^\s"',;&]+))""")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")
_COULD_BE_A_KEY = re.compile(r"(?=.*\d)(?=.*[a-zA-Z]).{6,}|\d{8,}|.{12,}", re.S)
_SHORTEST = 4  # redacting every "1" in a message would hide the message, not the secret


def masked(scenario: Scenario) -> Scenario:
    """The scenario as it is written to a result's folder."""
    written = msgspec.json.encode(_Masker().value(asdict(scenario), ""))
    return msgspec.json.decode(written, type=Scenario)


def masked_setting(key: str, value: Any) -> Any:
    """A "command", a "request" body, all settings (""), or one swept value of a dotted key."""
    return _Masker(swept="." in key, names_point="." in key).value(value, key)


def url_labels(urls: list[str]) -> list[str]:
    """Each URL masked, with a number after any that masking would make the same as another."""
    shown = {url: mask_url(url) for url in urls}
    alike = Counter(shown.values())
    return [shown[url] + f" ({urls.index(url) + 1})" * (alike[shown[url]] > 1) for url in urls]


def mask_url(url: str) -> str:
    return _Masker().url(url)


def secrets_of(scenario: Scenario, *, only_credentials: bool = False) -> list[str]:
    """The secrets that the scenario holds or names, for redacting what servers say."""
    names = (
        scenario.target.api_key_env,
        *(each.api_key_env for each in scenario.dataset.mix.values()),
    )
    masker = _Masker(certain={os.environ.get(name or USUAL_KEY_ENV, "").strip() for name in names})
    masker.value(asdict(scenario), "")
    secrets = masker.certain if only_credentials else masker.certain | masker.possible
    secrets |= {unquote(secret) for secret in secrets}
    secrets -= {each for each in secrets if each.isalpha() and harmless.PLAIN_VALUE.fullmatch(each)}
    return sorted(secret for secret in secrets if len(secret) >= _SHORTEST)


def hidden_digests(scenario: Scenario, salt: str) -> dict[str, str]:
    """A digest for each dotted key that has masked values, by which a change in them shows.

    It is slow and salted, and has only 16 bits, so that it cannot confirm a guess: one in 65,536 of
    all values fits it. Credentials are left out, since they may be rotated.
    """
    settings = asdict(scenario)
    shown = dict(leaves(_Masker().value(settings, "")))
    return {
        key: hashlib.scrypt(
            json.dumps(value, sort_keys=True).encode(),
            salt=f"{salt} {key}".encode(),
            n=2**14,
            r=8,
            p=1,
            dklen=2,
        ).hex()
        for key, value in leaves(_Masker(only_credentials=True).value(settings, ""))
        if value != shown[key]
    }


@dataclass(frozen=True)
class _Masker:
    """Masks values, and collects the text to redact in `certain` and `possible`."""

    certain: set[str] = field(default_factory=set)
    possible: set[str] = field(default_factory=set)
    swept: bool = False
    names_point: bool = False  # swept header and query values are shown only in a point's name
    in_schema: bool = False
    only_credentials: bool = False  # leave in clear whatever else would be masked

    def value(self, value: Any, path: str) -> Any:
        if sweep := _SWEEP.match(path):
            return replace(self, swept=True).value(value, path[sweep.end() :])
        if tenant := _OF_A_TENANT.match(path):
            path = f"target.{path[tenant.end() :]}"
        path = "command" if path == "target.api_key_command" else path
        name = path.rpartition(".")[2]
        if isinstance(value, dict):
            is_schema = harmless.SCHEMA_NAME.search(name) or value.get("type") == "object"
            inner = replace(self, in_schema=True) if is_schema else self
            return {k: inner.value(v, f"{path}.{k}" if path else str(k)) for k, v in value.items()}
        if isinstance(value, list):
            if name in ("args", "command") and all(isinstance(v, str | int | float) for v in value):
                return self._arguments(list(map(str, value)), has_program=name == "command")
            return [self.value(item, path) for item in value]
        if isinstance(value, str):
            return self._text(value, path, name)
        is_pin = type(value) is int and _FREE_FORM.match(path) and SECRET_NAME.search(name)
        is_token_id = re.search("(?i)(eos|bos|pad|stop|end)[-_]?token", name)
        return self._hide(name, str(value)) if is_pin and not is_token_id else value

    def url(self, url: str, *, web: bool = False) -> str:
        """Without its login and query values, or a part of an HTTP path that looks like a key."""

        def part(match: re.Match[str]) -> str:
            is_key = not match[0].endswith(f"={MASK}") and looks_like_key(unquote(match[0]))
            return self._hide("", match[0]) if is_key else match[0]

        url = self._login_and_query(url)
        return _URL_PART.sub(part, url) if web or re.match("(?i)https?://", url) else url

    def _text(self, text: str, path: str, name: str) -> str:
        if path == "target.api_key_env":  # people put the key itself here
            return text if text in (USUAL_KEY_ENV, *os.environ) else MASK
        free_form = _FREE_FORM.match(path)
        in_headers = ".headers." in f".{path}"
        # All that lies within something like `credentials: {...}` is secret.
        outer = path.split(".") if free_form and not self.in_schema else []
        for each in [name, *(each for each in outer if each != "headers")]:
            if SECRET_NAME.search(each):
                return self._hide(each, text)
        if in_headers and not harmless.PLAIN_HEADER.fullmatch(name) and not self.names_point:
            return self._hide(name, text)
        if free_form and text.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                shown = self.value(given := json.loads(text), path)
                return text if shown == given else json.dumps(shown, separators=(",", ":"))
        if free_form and not self._is_harmless(text, name, known=in_headers):
            return self._hide(name, text)
        is_url = name in _WEB_KEYS + _LOCATION_KEYS or _URL.match(text)
        return self.url(text, web=name in _WEB_KEYS) if is_url else text

    def _is_harmless(self, text: str, name: str, *, known: bool) -> bool:
        if harmless.PLAIN_VALUE.fullmatch(text):
            return True
        setting, any_text = harmless.SETTING_NAME.search(name), harmless.TEXT_NAME.search(name)
        if _URL.match(text) and ";" not in text:  # its secrets are masked part by part
            return bool(setting or any_text or self.swept or self.in_schema)
        if harmless.KEY_PREFIX.search(text) or any(_named_secrets(text)):
            return False
        if known or self.in_schema:
            return True
        if re.search(r":[^\s:]+@", text):  # a login
            return False
        if any_text or looks_like_key(text):
            return bool(any_text)
        return self.swept or bool(setting and harmless.ONE_WORD.fullmatch(text))

    def _login_and_query(self, url: str) -> str:
        def login(match: re.Match[str]) -> str:
            self._hide("password", match[2].partition(":")[2] or match[2])
            return f"{match[1] or ''}{MASK}@"

        def query(match: re.Match[str]) -> str:
            name, value = match.groups()
            plain = self.names_point and not SECRET_NAME.search(name) and not looks_like_key(value)
            if plain or harmless.PLAIN_QUERY.fullmatch(name):
                return match[0]
            return f"{name}={self._hide(name, value)}"

        return _QUERY.sub(query, _LOGIN.sub(login, url))

    def _arguments(self, arguments: list[str], *, has_program: bool) -> list[str]:
        """Each word is judged by the flag before it."""
        shown: list[str] = []
        flag, after_key_flag = "", False
        for word in arguments:
            name, equals, value = word.partition("=")
            # vLLM's --api-key takes several values, and a key may begin with one dash.
            if after_key_flag and not word.startswith("--"):
                flag = word if harmless.FLAG.fullmatch(word) else flag
                shown.append(self._hide(flag, word))
                continue
            flag = "" if after_key_flag else flag
            is_key = bool(re.fullmatch(r"[\w.-]+", name) and _KEY_FLAG.search(name))
            if is_key and equals:
                shown.append(f"{name}={self._hide(name, value)}")
            elif (is_key and word.startswith("-")) or harmless.FLAG.fullmatch(word):
                shown.append(flag := word)
                after_key_flag = is_key
                continue
            else:
                is_script = flag.endswith("c") and any(each.endswith("sh") for each in shown[-2:-1])
                is_program = has_program and not shown
                shown.append(self._argument(word, flag, script=is_script, program=is_program))
            after_key_flag &= shown[-1] == MASK
            if not harmless.LIST_FLAG.search(flag):
                flag = "model" if shown[-1].endswith("serve") else ""
        return shown

    def _argument(self, given: str, flag: str, *, script: bool, program: bool) -> str:
        def within(match: re.Match[str]) -> str:
            secret = _KEY_FLAG.search(match[1])
            return f"{match[1]}{match[2]}{self._hide(match[1], match[3])}" if secret else match[0]

        word = _FLAG_AND_VALUE.sub(within, given)
        word = self._login_and_query(word) if "://" in word else word
        if word != given:  # that may have cut JSON short, and with it the search for secrets
            self._note_parts(given)
        if script:
            return self._script(word)
        name, _, value = word.partition("=")
        is_variable = re.fullmatch(r"[A-Z_][A-Z\d_]*", name) and not looks_like_key(name)
        if value.strip("=") and (harmless.FLAG.fullmatch(name) or is_variable):
            return f"{name}={self.value(value, 'command.' + name.lstrip('-'))}"
        known = harmless.ONE_WORD if program else harmless.COMMAND_WORD
        if known.fullmatch(word) and not looks_like_key(word) and not SECRET_NAME.search(flag):
            return word
        return str(self.value(word, f"command.{flag.lstrip('-')}"))

    def _script(self, script: str) -> str:
        """A command line in one argument, as after `bash -c`."""
        written = _SHELL_WORD.findall(script)
        words = [re.sub(r"""^([\w.-]+=|)(['"])(.*)\2$""", r"\1\3", word) for word in written]
        shown = self._arguments(words, has_program=True)
        if shown == words:
            return script
        return " ".join(
            original if new == word else shlex.quote(new) if re.search(r'[\s"]', new) else new
            for original, word, new in zip(written, words, shown, strict=True)
        )

    def _hide(self, name: str, text: str) -> str:
        if SECRET_NAME.search(name) or harmless.KEY_PREFIX.search(text):
            self.certain.update([text, text.rpartition(" ")[2]])  # the token in "Bearer token" too
        elif _COULD_BE_A_KEY.fullmatch(text):
            (self.certain if looks_like_key(text) else self.possible).add(text)
        self._note_parts(text)
        is_credential = CREDENTIAL_NAME.search(name.lstrip("-")) or harmless.KEY_PREFIX.match(text)
        return text if self.only_credentials and not is_credential else MASK

    def _note_parts(self, text: str) -> None:
        """A server may echo one key of a list, or the password in a connection string."""
        self.certain.update(_named_secrets(text), re.findall(r"://[^/:@\s]*:([^\s@]+)@", text))
        if basic := re.fullmatch(r"(?i)basic (\S+)", text):
            with suppress(ValueError):
                self.certain.add(b64decode(basic[1]).decode().partition(":")[2])
        parts = re.split(r"""[\s"',;:&@]+|=(?=[^=])""", text)
        self.possible.update(
            part for part in parts if _COULD_BE_A_KEY.fullmatch(part) and re.search(r"\d", part)
        )


def _named_secrets(text: str) -> Iterator[str]:
    """The values in pairs like `password=x`, `--key x` or `"token": "x"`."""
    pairs = _NAME_AND_VALUE.findall(text) + re.findall(r"(?<!\S)(?=(--[\w-]+) ([^\s-]\S*))", text)
    return (value for name, value in pairs if SECRET_NAME.search(name) and value != "Bearer")
