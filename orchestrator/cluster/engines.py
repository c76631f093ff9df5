"""The command that starts each engine. The serving actor fills in {host}, {port} and {python}."""

from pathlib import PurePath

from orchestrator.errors import InputError
from orchestrator.scenario.schema import Serve

_ADDRESS = ["--host", "{host}", "--port", "{port}"]
_PARALLELISM = {"-tp", "-pp", "-dp", "--tp", "--pp", "--dp", "--tp-size", "--pp-size", "--dp-size"}
_PARALLELISM |= {f"--{kind}-parallel-size" for kind in ("tensor", "pipeline", "data")}


def gpus_per_replica(serve: Serve) -> int:
    return int(serve.engine in ("vllm", "sglang")) if serve.gpus is None else serve.gpus


def command(serve: Serve) -> list[str]:
    flags = {argument.partition("=")[0].replace("_", "-") for argument in serve.args}
    if serve.engine == "command":
        return serve.command + serve.args
    for flag in flags & {"--host", "--port"}:
        raise InputError(f"serve.args may not set {flag}: each replica gets its own address.")
    model, gpus = serve.model or "", gpus_per_replica(serve)
    # Whoever lays out the GPUs in serve.args has the last word.
    parallel = [] if flags & _PARALLELISM else ["--tensor-parallel-size", str(max(1, gpus))]
    weights = ["--model" if model.endswith(".gguf") else "--hf-repo", model]
    alias = ["--alias", PurePath(model).name]
    commands = {
        "vllm": ["vllm", "serve", model, *_ADDRESS, *parallel],
        "sglang": [
            "sglang",
            "serve",
            "--model-path",
            model,
            *_ADDRESS,
            *parallel,
            "--enable-metrics",
        ],
        "llamacpp": ["llama-server", *weights, *alias, *_ADDRESS, "--metrics"],
        "simulator": ["{python}", "-m", "workers.serving.simulator", *_ADDRESS],
    }
    return commands[serve.engine or ""] + serve.args


def api_key(serve: Serve) -> str | None:
    """The key that the engine is told to require, which our requests must then carry."""
    words = [part for argument in serve.command + serve.args for part in argument.split("=", 1)]
    flagged = [words[i + 1] for i, word in enumerate(words[:-1]) if word == "--api-key"]
    if flagged:
        return flagged[0]
    return serve.env.get("VLLM_API_KEY") or serve.env.get("LLAMA_API_KEY")
