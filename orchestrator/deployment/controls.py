"""Tells the engines to empty their prefix caches, or to profile.

Each replica is called directly, because a router would pass the call on to only one.
"""

from time import monotonic, sleep

from yarl import URL

from orchestrator.console import waiting
from orchestrator.errors import TargetError
from orchestrator.scenario.endpoints import route_url
from workers.model.target import Target
from workers.transport.fetch import HttpRequest, fetch

# vLLM's, with any cache that it has offloaded; and SGLang's.
_RESET_ROUTES = {"/reset_prefix_cache": {"reset_external": "true"}, "/flush_cache": {}}
_BUSY_S, _WRITING_S = 60, 900


@waiting("Emptying the prefix caches")
def reset_caches(replicas: Target) -> None:
    """An engine declines while it has requests: vLLM with "success": false, and SGLang with a 400."""
    deadline = monotonic() + _BUSY_S
    for endpoint in replicas.endpoints:
        while True:
            routes = _RESET_ROUTES.items()
            urls = (URL(route_url(endpoint, r), encoded=True).extend_query(q) for r, q in routes)
            calls = (HttpRequest(endpoint, str(url), {}) for url in urls)
            answers = (fetch(replicas, [call], 30)[0] for call in calls)
            got = next((each for each in answers if each.status in (200, 400)), None)
            if got and got.status == 200 and got.json().get("success") is not False:
                break
            if got is None or monotonic() > deadline:
                cause = (
                    f"was still busy after {_BUSY_S} s"
                    if got
                    else "has no route for it (vLLM needs VLLM_SERVER_DEV_MODE=1)"
                )
                raise TargetError(
                    f"cannot empty the prefix cache: {endpoint.label} {cause}. Remove target.reset_cache."
                )
            sleep(0.5)


def profile(replicas: Target, route: str) -> str | None:
    """Call /start_profile or /stop_profile on each replica. Returns a warning if one fails."""
    calls = [
        HttpRequest(endpoint, route_url(endpoint, route), {}) for endpoint in replicas.endpoints
    ]
    for call, got in zip(calls, fetch(replicas, calls, _WRITING_S), strict=True):
        if got.status != 200:
            return f"There may be no profile: {call.endpoint.label} answered {route} with {got.status}."
    return None
