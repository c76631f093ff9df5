"""From `target.*` to what a client needs: full URLs, headers, proxy and trusted certificates."""

import ipaddress
import os
import re
import shlex
import ssl
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.request import getproxies, proxy_bypass

from msgspec.structs import replace
from yarl import URL

from orchestrator.errors import InputError
from orchestrator.scenario.schema import USUAL_KEY_ENV, Scenario, TargetKeys
from orchestrator.scenario.secrets import mask_url, secrets_of, url_labels
from workers.dialects import DIALECTS, api_of
from workers.model.target import Endpoint, Limits, Target
from workers.transport.dial import basic_login, tls_context

_ROUTES = "|".join(dialect.route.removeprefix("/v1") for dialect in DIALECTS.values())
_ROUTE = re.compile(rf"(?P<version>/v\d+\w*)?(?P<route>{_ROUTES})?/*$")
# Base URLs that take a route with no /v1 before it: Gemini's, Vertex's and Azure's deployments.
_WHOLE_BASE = re.compile(r"/v\d+\w*(/.+)?/(openai|openapi)$|/openai/deployments/[^/]+$")
_COLD_S = 600  # vLLM allows one step 300 s, as when it compiles a kernel
_AZURE_HOST = re.compile(r"\.(azure\.(com|us|cn)|azure-api\.net|cognitive\.microsoft\.com)$")


def resolve_target(
    scenario: Scenario,
    urls: list[str],
    key: str | None = None,
    keys: TargetKeys | None = None,
    *,
    direct: bool = False,
) -> Target:
    """`keys` are a tenant's, in place of `target`."""
    keys = keys or scenario.target
    parsed = [parse_url(url, "target.url") for url in urls]
    api_keys = [key or _api_key(keys, url) for url in parsed]
    named = bool(key or keys.api_key_env)
    endpoints = [
        _endpoint(url, keys, own, named=named, direct=direct)
        for url, own in zip(parsed, api_keys, strict=True)
    ]
    labels = url_labels([each.url for each in endpoints])
    endpoints = [replace(each, label=label) for each, label in zip(endpoints, labels, strict=True)]
    sent = [endpoint.headers.get("Authorization", "").partition(" ")[2] for endpoint in endpoints]
    sent += [URL(endpoint.proxy).password or "" for endpoint in endpoints if endpoint.proxy]
    logins = {login for login in (*sent, *api_keys) if login and len(login) > 3}
    limits_s = {f"{name}_s": seconds for name, seconds in vars(keys.timeouts).items()}
    return Target(
        endpoints=endpoints,
        api=keys.api,
        stream=keys.stream and DIALECTS[keys.api].generates,
        n=keys.n,
        ignore_eos=keys.ignore_eos,
        extra_body=keys.extra_body,
        length_field=keys.length_field,
        min_tokens=keys.min_tokens,
        session_headers=[
            name for name in keys.session_header if name.lower() not in map(str.lower, keys.headers)
        ],
        keepalive=keys.keepalive,
        group_by_header=keys.group_by_header,
        ca_pem=_read_authority(keys.ca_file) if keys.ca_file else None,
        identity_pem=_read_identity(keys) if keys.cert_file else None,
        insecure=keys.insecure,
        limits=Limits(**limits_s, response_bytes=int(keys.max_response_mb * 2**20)),
        secrets=sorted(logins.union(secrets_of(scenario))),
        credentials=sorted(logins.union(secrets_of(scenario, only_credentials=True))),
        renews_key=bool(keys.api_key_command),
    )


def our_target(
    scenario: Scenario, urls: list[str], key: str | None, keys: TargetKeys | None = None
) -> Target:
    """Servers that we started. No proxy leads to them, and a first answer may take minutes."""
    target = resolve_target(scenario, urls, key, keys, direct=True)
    return replace(target, limits=replace(target.limits, probe_s=_COLD_S))


def route_url(endpoint: Endpoint, route: str) -> str:
    """Another route of the same server, such as /v1/models or /tokenize."""
    url = URL(endpoint.url, encoded=True)
    base, version = _base_and_version(url.raw_path)
    route = version + route.removeprefix("/v1") if route.startswith("/v1/") else route
    return str(url.with_path(base + route, encoded=True, keep_query=True))


def chat_settings(keys: TargetKeys) -> str:
    """What turns this target to the chat API. A URL that ends in another's route must lose it."""
    if not any(map(api_of, keys.urls)):
        return "target.api=chat"
    bases = []
    for url in (parse_url(text, "target.url") for text in keys.urls):
        path = "".join(_base_and_version(url.raw_path))
        bases.append(str(url.with_path(path, encoded=True, keep_query=True)))
    if any(mask_url(base) != base for base in bases):
        return "target.api=chat, with the server's base URL as target.url"
    urls = bases[0] if len(bases) == 1 else f"[{','.join(bases)}]"
    return f"target.api=chat {shlex.quote(f'target.url={urls}')}"


def parse_url(text: str, key: str) -> URL:
    text = text.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and url.port and " " not in url.host:
            return url.with_fragment(None)
    except ValueError:
        pass
    raise InputError(f'{key} "{mask_url(text)}" is not an HTTP URL like http://localhost:8000.')


def plain_endpoint(
    url: URL, headers: dict[str, str] | None = None, *, direct: bool = False
) -> Endpoint:
    headers = dict(headers or {})
    if url.user is not None or url.password is not None:
        headers["Authorization"] = basic_login(url)
    bare = url.with_user(None)
    return Endpoint(str(bare), mask_url(str(bare)), headers, None if direct else _proxy_for(bare))


def _endpoint(
    url: URL, keys: TargetKeys, key: str | None, *, named: bool, direct: bool
) -> Endpoint:
    """A key that the scenario did not name may be meant for another server, so plain HTTP waits."""
    dialect = DIALECTS[keys.api]
    headers = dict(dialect.headers)
    if key:
        headers["Authorization"] = f"Bearer {key}"
        if dialect.key_header:
            headers[dialect.key_header] = key
        on_azure = _AZURE_HOST.search(url.host or "") or "/openai/deployments/" in url.path
        if on_azure and not key.startswith("eyJ"):  # an Entra token goes only in Authorization
            headers["api-key"] = key
    given = {name.lower() for name in keys.headers}
    headers = {k: v for k, v in headers.items() if k.lower() not in given} | keys.headers
    routed = url.with_path(_route(url.raw_path, keys), encoded=True, keep_query=True)
    if named or url.scheme == "https":
        return plain_endpoint(routed, headers, direct=direct)
    keyless = {k: v for k, v in headers.items() if k in dialect.headers or k in keys.headers}
    endpoint = plain_endpoint(routed, keyless, direct=direct)
    held_back = {k: v for k, v in headers.items() if k not in endpoint.headers}
    return replace(endpoint, headers_after_401=held_back)


def _route(path: str, keys: TargetKeys) -> str:
    if (named := api_of(path)) not in (None, keys.api):
        raise InputError(
            f"target.url ends in the route of the {named} API, but target.api is {keys.api}. "
            "Give the server's base URL, or change target.api."
        )
    (base, version), route = _base_and_version(path), DIALECTS[keys.api].route
    if not route.startswith("/v1/"):
        return base + (route if keys.stream else DIALECTS[keys.api].whole_route or route)
    return path.rstrip("/") if named else base + version + route.removeprefix("/v1")


def _base_and_version(path: str) -> tuple[str, str]:
    """The path without its version and route, and the version (like /v1) to put before a route."""
    base, version, *_ = _ROUTE.split(path, 1)
    return base, version or ("" if _WHOLE_BASE.search(base) else "/v1")


def _api_key(keys: TargetKeys, url: URL) -> str | None:
    name, own = keys.api_key_env or USUAL_KEY_ENV, DIALECTS[keys.api].key_env
    if name == USUAL_KEY_ENV:
        if f".{url.host}".rstrip(".").endswith(".anthropic.com"):  # never send it OpenAI's key
            name = "ANTHROPIC_API_KEY"
        elif os.environ.get(own, "").strip():
            name = own
    key = os.environ.get(name, "").strip()
    if not key and keys.api_key_env not in (None, USUAL_KEY_ENV):
        # The message leaves the value out, since people put the key itself here.
        raise InputError(
            "target.api_key_env names an environment variable that is not set. It takes the "
            "variable's name, not the key: export MY_KEY=..., then target.api_key_env=MY_KEY."
        )
    if not key.isprintable():
        raise InputError(f"the key in ${name} has a line break or control character.")
    return key or None


def _proxy_for(url: URL) -> str | None:
    host, proxies = url.host or "", getproxies()
    try:
        address = ipaddress.ip_address(host)
        direct = address.is_loopback or address.is_unspecified
        direct |= any(address in network for network in _networks(proxies.get("no", "")))
    except ValueError:
        direct = host.rstrip(".").rpartition(".")[2] == "localhost"
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if direct or not proxy or proxy_bypass(f"{host}:{url.port}"):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.startswith("http://"):
        raise InputError(
            f"the proxy {mask_url(proxy)} is not supported: it must be a plain http:// one. "
            f"Unset it, or add {host} to NO_PROXY."
        )
    return proxy


def _networks(no_proxy: str) -> Iterator[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    for entry in no_proxy.replace(",", " ").split():
        with suppress(ValueError):  # a host name, not an address range
            yield ipaddress.ip_network(entry.replace("[", "").replace("]", ""), strict=False)


def _read_authority(path: str) -> str:
    pem = _read_pem(path, "target.ca_file")
    try:
        ssl.create_default_context(cadata=pem or " ")
    except (ssl.SSLError, ValueError):
        raise InputError(f"target.ca_file {path} holds no PEM certificate.") from None
    return pem


def _read_identity(keys: TargetKeys) -> str:
    files = {"target.cert_file": keys.cert_file, "target.key_file": keys.key_file}
    pem = "\n".join(_read_pem(path, key) for key, path in files.items() if path)
    try:
        tls_context(Target([], identity_pem=pem, insecure=True))
    except OSError:
        raise InputError(
            "target.cert_file and target.key_file must hold a PEM certificate and the key that "
            "goes with it, with no passphrase. One file may hold both."
        ) from None
    return pem


def _read_pem(path: str, key: str) -> str:
    try:
        return Path(path).expanduser().read_text("ascii", errors="ignore")
    except OSError as error:
        raise InputError(f"cannot read {key} {path}: {error.strerror}.") from None
