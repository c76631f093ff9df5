"""A hosted API's rate limit: a token bucket for requests, and one for tokens.

A bucket refills at a steady rate, and holds some seconds' worth. All its state is the time at
which it will be full again, which each request that it lets through moves later.
"""


class Quota:
    def __init__(self, requests_per_s: float, tokens_per_s: float, burst_s: float) -> None:
        rates = {"requests": requests_per_s, "tokens": tokens_per_s}
        self._rates = {unit: rate for unit, rate in rates.items() if rate}
        self._full_ns = dict.fromkeys(self._rates, 0)
        self._burst_ns = round(burst_s * 1e9)

    def charge(self, tokens: int, now_ns: int) -> int:
        """Returns 0 if the request may pass. If not, it costs nothing, and must wait that long."""
        amounts = {"requests": 1, "tokens": tokens}
        costs_ns = {unit: int(amounts[unit] * 1e9 / rate) for unit, rate in self._rates.items()}
        wait_ns = 0
        for unit, cost_ns in costs_ns.items():
            # A request that is larger than the bucket passes when that is full, and leaves a debt.
            wait_ns = max(wait_ns, self._full_ns[unit] - now_ns - max(0, self._burst_ns - cost_ns))
        if not wait_ns:
            for unit, cost_ns in costs_ns.items():
                self._full_ns[unit] = max(self._full_ns[unit], now_ns) + cost_ns
        return wait_ns

    def headers(self, now_ns: int) -> dict[str, str]:
        """What each bucket holds when full, and now, under OpenAI's names."""
        headers = {}
        for unit, rate in self._rates.items():
            left_ns = max(0, self._burst_ns - max(0, self._full_ns[unit] - now_ns))
            headers[f"x-ratelimit-limit-{unit}"] = str(int(self._burst_ns * rate / 1e9))
            headers[f"x-ratelimit-remaining-{unit}"] = str(int(left_ns * rate / 1e9))
        return headers
