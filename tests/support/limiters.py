"""Scripted servers with the rate limits that gateways have, other than the simulator's bucket."""

from collections import deque

from tests.support.virtual_server import Scripted, error

_MINUTE_NS = 60 * 10**9


def by_the_minute(limit, *, sliding, headers=True):
    """It counts the requests of the last minute, or of the minute on the clock."""
    taken_ns = deque()

    def script(request):
        now_ns = request.arrived_ns
        since_ns = now_ns - (_MINUTE_NS if sliding else now_ns % _MINUTE_NS)
        while taken_ns and taken_ns[0] < since_ns:
            taken_ns.popleft()
        answer = error(429, "rate limit")
        if len(taken_ns) < limit:
            taken_ns.append(now_ns)
            answer = request.stream()
        if headers:
            answer.headers |= {
                "X-RateLimit-Limit": str(limit),
                "X-RateLimit-Remaining": str(limit - len(taken_ns)),
            }
        return answer

    return Scripted(script)
