"""From `target.*` to what a client needs: full URLs, headers, proxy and trusted certificates."""

import ipaddress
import os
import re
import ssl
from pathlib import Path
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from orchestrator.errors import InputError
from orchestrator.scenario.rules import api_of
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.schema import Target as TargetKeys
from orchestrator.scenario.secrets import mask_url, secrets_of
from workers.dialects import DIALECTS
from workers.orders import Endpoint, Limits, Target
from workers.wire.pool import basic_login

_ROUTE = re.compile(
    r"(?P<version>/v\d+\w*)?(?P<route>/chat/completions|/completions|/embeddings|/responses"
    r"|/messages|/generate_stream|/generate)?/*$"
)


def resolve_target(scenario: Scenario, urls: list[str], key: str | None = None) -> Target:
    keys, timeouts = scenario.target, scenario.target.timeouts
    key = key or _api_key(keys)
    endpoints = [_endpoint(url, keys, key) for url in urls]
    logins = [endpoint.headers.get("Authorization", "").partition(" ")[2] for endpoint in endpoints]
    logins += [URL(endpoint.proxy).password or "" for endpoint in endpoints if endpoint.proxy]
    return Target(
        endpoints=endpoints,
        api=keys.api,
        stream=keys.stream and keys.api != "embeddings",
        n=keys.n,
        ignore_eos=keys.ignore_eos,
        extra_body=keys.extra_body,
        keepalive=keys.keepalive,
        group_by_header=keys.group_by_header,
        ca_pem=_read_authority(keys.ca_file) if keys.ca_file else None,
        insecure=keys.insecure,
        limits=Limits(
            timeouts.connect,
            timeouts.first_token,
            timeouts.idle,
            timeouts.total,
            int(keys.max_response_mb * 2**20),
        ),
        secrets=sorted({*secrets_of(scenario), *(login for login in logins if len(login) > 3)}),
    )


def side_url(endpoint: Endpoint, route: str) -> str:
    """Another route of the same server, such as /v1/models or /tokenize."""
    url = URL(endpoint.url, encoded=True)
    ending = _ROUTE.search(url.raw_path)
    assert ending is not None  # the pattern matches every path
    if route.startswith("/v1/") and ending["version"]:
        route = ending["version"] + route.removeprefix("/v1")
    return str(url.with_path(url.raw_path[: ending.start()] + route, encoded=True, keep_query=True))


def parse_url(text: str, key: str) -> URL:
    text = text.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and url.port and " " not in url.host:
            return url.with_fragment(None)
    except ValueError:
        pass
    raise InputError(f'{key} "{mask_url(text)}" is not an HTTP URL like http://localhost:8000.')


def plain_endpoint(url: URL, headers: dict[str, str] | None = None) -> Endpoint:
    headers = dict(headers or {})
    if url.user is not None or url.password is not None:
        headers["Authorization"] = basic_login(url)
    bare = url.with_user(None)
    return Endpoint(str(bare), mask_url(str(bare)), headers, _proxy_for(bare))


def _endpoint(text: str, keys: TargetKeys, key: str | None) -> Endpoint:
    url = parse_url(text, "target.url")
    headers = {"anthropic-version": "2023-06-01"} if keys.api == "messages" else {}
    if key:
        headers["Authorization"] = f"Bearer {key}"
        if keys.api == "messages":
            headers["x-api-key"] = key
    given = {name.lower() for name in keys.headers}
    headers = {k: v for k, v in headers.items() if k.lower() not in given} | keys.headers
    routed = url.with_path(_route(url.raw_path, keys), encoded=True, keep_query=True)
    return plain_endpoint(routed, headers)


def _route(path: str, keys: TargetKeys) -> str:
    if (named := api_of(path)) not in (None, keys.api):
        raise InputError(
            f"target.url ends in the route of the {named} API, but target.api is {keys.api}. "
            "Give the server's base URL, or change target.api."
        )
    ending = _ROUTE.search(path)
    assert ending is not None  # the pattern matches every path
    base, route = path[: ending.start()], DIALECTS[keys.api].route
    if not route.startswith("/v1/"):
        return base + (route if keys.stream else "/generate")
    if named:
        return path.rstrip("/")
    return base + (ending["version"] or "/v1") + route.removeprefix("/v1")


def _api_key(keys: TargetKeys) -> str | None:
    key = os.environ.get(keys.api_key_env, "").strip()
    if not key and keys.api_key_env != TargetKeys.api_key_env:
        # Not quoted, since people put the key itself here.
        raise InputError(
            "target.api_key_env names an environment variable that is not set. It takes the "
            "variable's name, not the key: export MY_KEY=..., then target.api_key_env=MY_KEY."
        )
    if not key.isprintable():
        raise InputError(f"the key in ${keys.api_key_env} has a line break or control character.")
    return key or None


def _proxy_for(url: URL) -> str | None:
    host = url.host or ""
    try:
        address = ipaddress.ip_address(host)
        loopback = address.is_loopback or address.is_unspecified
    except ValueError:
        loopback = host.rstrip(".").rpartition(".")[2] == "localhost"
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if loopback or not proxy or proxy_bypass(f"{host}:{url.port}"):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.startswith("http://"):
        raise InputError(
            f"the proxy {mask_url(proxy)} is not a plain http:// one, which is all that we can "
            f"use. Unset it, or add {host} to NO_PROXY."
        )
    return proxy


def _read_authority(path: str) -> str:
    try:
        pem = Path(path).expanduser().read_bytes().decode("ascii", errors="ignore")
        ssl.create_default_context(cadata=pem or " ")
    except (ssl.SSLError, ValueError):
        raise InputError(f"target.ca_file {path} holds no PEM certificate.") from None
    except OSError as error:
        raise InputError(f"cannot read target.ca_file {path}: {error.strerror}.") from None
    return pem
