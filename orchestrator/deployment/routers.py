"""The command that starts vLLM's router or SGLang's."""

from typing import NamedTuple

from orchestrator.deployment.engines import ADDRESS, Launch, api_key, connector_of
from orchestrator.scenario.flags import flags_in, of_pool
from orchestrator.scenario.schema import Serve

PACKAGES = {"vllm": "vllm-router", "sglang": "sglang-router"}


class Worker(NamedTuple):
    role: str | None
    url: str
    side_port: str


def router(serve: Serve, workers: list[Worker]) -> Launch:
    """Retries are off, since they hide errors."""
    sglang, given = serve.router_kind == "sglang", flags_in(serve.router.args)
    words = ["python", "-m", "sglang_router.launch_router"] if sglang else ["vllm-router"]
    words += [*ADDRESS, "--policy", serve.router.policy or "round_robin"]
    words += ["--prometheus-host", "{host}", "--prometheus-port", "{side_port}"]
    words += ["--worker-startup-check-interval", "1"]
    words += ["--disable-retries"] * (not any(flag.startswith("--retry-") for flag in given))
    words += ["--disable-circuit-breaker"] * (not any(flag.startswith("--cb-") for flag in given))
    env = {}
    if key := api_key(serve):  # vLLM's router sends the variable to pools, and else the flag
        words += ["--api-key", key] * ("--api-key" not in given)
        env["OPENAI_API_KEY"] = key
    if not serve.split:
        words += ["--worker-urls", *(worker.url for worker in workers)]
        return Launch(words + serve.router.args, env)
    words.append("--pd-disaggregation" if sglang else "--vllm-pd-disaggregation")
    connector = connector_of(of_pool(serve, "prefill"))
    if not sglang and connector in ("mooncake", "moriio"):
        words += ["--kv-connector", connector]
    bootstraps = sglang or connector == "mooncake"
    for role, url, side_port in workers:
        words += [f"--{role}", url] + [side_port] * (bootstraps and role == "prefill")
    return Launch(words + serve.router.args, env)
