"""The other load generators: how each is installed, into a venv of its own, run and read."""

import json
import re
import subprocess
import sys
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from scripts.benchmarks.loads import Figures, Load, Tool

HOME = Path(__file__).parents[2] / ".cache/peers"
VLLM, AIPERF, TORCH = "vllm==0.35.0", "aiperf==0.13.0", "torch==2.13.0"
# MLPerf's client is not on PyPI and needs Python 3.12, so it takes part only if it was installed there.
MLPERF = HOME / "mlperf/bin/inference-endpoint"
_GPU_ONLY = re.compile(
    r"torch|nvidia|cuda|flashinfer|triton|tilelang|kernels|tvm|tokenspeed|nvtx|pynv|tensor(s\b)",
    re.I,
)
_QUIET = (
    "env",
    "VLLM_TARGET_DEVICE=cpu",
    "VLLM_NO_USAGE_STATS=1",
    "DO_NOT_TRACK=1",
    "HF_HUB_OFFLINE=1",
)


@cache
def tokenizer() -> Path:
    folder = HOME / "tokenizer"
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        if not (folder / file).exists():
            hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", file, local_dir=folder)
    return folder


def _pip(venv: str, *arguments: Any) -> None:
    if not (HOME / venv / "bin/pip").exists():
        subprocess.run([sys.executable, "-m", "venv", HOME / venv], check=True)
    subprocess.run([HOME / venv / "bin/pip", "--quiet", *arguments], check=True)


def _client_needs(requirement: str) -> bool:
    for_the_cpu = requirement.startswith(("safetensors", "compressed"))
    return "extra ==" not in requirement and (for_the_cpu or not _GPU_ONLY.search(requirement))


def install_vllm_rs() -> Path:
    """Returns vLLM's wheel, which holds it."""
    tokenizer()
    if not any(HOME.glob("vllm-*.whl")):
        _pip("vllm", "download", "--no-deps", "--dest", HOME, VLLM)
    (path,) = HOME.glob("vllm-*.whl")
    if not (HOME / "vllm/vllm-rs").exists():
        with zipfile.ZipFile(path) as wheel:
            (HOME / "vllm/vllm-rs").write_bytes(wheel.read("vllm/vllm-rs"))
        (HOME / "vllm/vllm-rs").chmod(0o755)
    return path


def install() -> None:
    path = install_vllm_rs()
    if not (HOME / "vllm/bin/vllm").exists():
        print("Installing vLLM's client, without what only its engine needs.")
        with zipfile.ZipFile(path) as wheel:
            (about,) = [name for name in wheel.namelist() if name.endswith(".dist-info/METADATA")]
            needs = re.findall(r"^Requires-Dist: (.*)", wheel.read(about).decode(), re.M)
        _pip("vllm", "install", TORCH, "pandas", *filter(_client_needs, needs))
        _pip("vllm", "install", "--no-deps", path)
    if not (HOME / "aiperf/bin/aiperf").exists():
        print("Installing AIPerf.")
        _pip("aiperf", "install", AIPERF)


def vllm_flags(load: Load, url: str, folder: Path) -> list[Any]:
    flags = f"""--backend openai-chat --base-url {url} --endpoint /v1/chat/completions
        --model referee --random-input-len 256 --random-output-len {load.tokens}
        --request-rate {load.rate} --num-prompts {load.requests}
        --disable-tqdm --save-result --result-filename result.json"""
    return [*flags.split(), "--tokenizer", tokenizer(), "--result-dir", folder]


def _vllm_figures(folder: Path, _: object) -> Figures:
    result = json.loads((folder / "result.json").read_text())
    return {"ttft_p99": result["p99_ttft_ms"], "gap_p99": result["p99_itl_ms"]}


def _aiperf_command(load: Load, url: str, folder: Path) -> list[Any]:
    flags = f"""profile --url {url} --model referee --endpoint-type chat --streaming
        --isl 256 --osl {load.tokens} --request-rate {load.rate} --request-count {load.requests}
        --ui none --no-gpu-telemetry --no-server-metrics"""
    places = ["--tokenizer", tokenizer(), "--artifact-dir", folder / "aiperf"]
    return ["env", "DO_NOT_TRACK=1", HOME / "aiperf/bin/aiperf", *flags.split(), *places]


def _aiperf_figures(folder: Path, _: object) -> Figures:
    result = json.loads(next(folder.glob("aiperf/**/profile_export_aiperf.json")).read_text())
    return {
        "ttft_p99": result["time_to_first_token"]["p99"],
        "gap_p99": result["inter_chunk_latency"]["p99"],
    }


def _mlperf_command(load: Load, url: str, folder: Path) -> list[Any]:
    prompts = ({"prompt": f"{row}" + " word" * 250} for row in range(load.requests))
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    model = {"name": "referee", "max_new_tokens": load.tokens, "streaming": "on"}
    config = {
        "type": "online",
        "model_params": model | {"tokenizer_name": str(tokenizer())},
        "datasets": [{"name": "it", "type": "performance", "path": f"{folder}/prompts.jsonl"}],
        "settings": {
            "runtime": {"min_duration_ms": 0, "n_samples_to_issue": load.requests},
            "load_pattern": {"type": "poisson", "target_qps": load.rate},
            "client": {"stream_all_chunks": True, "num_workers": 1},
        },
        "endpoint_config": {"endpoints": [url]},
        "report_dir": f"{folder}/mlperf",
        "enable_cpu_affinity": False,  # or it would leave its core
    }
    (path := folder / "mlperf.yaml").write_text(json.dumps(config))
    return [*_QUIET, MLPERF, "benchmark", "from-config", "--config", path]


def _mlperf_figures(folder: Path, _: object) -> Figures:
    metrics = json.loads((folder / "mlperf/metrics/final_snapshot.json").read_text())["metrics"]
    p99_ms = {m["name"]: m["percentiles"]["99.0"] / 1e6 for m in metrics if m.get("percentiles")}
    return {"ttft_p99": p99_ms["ttft_ns"], "gap_p99": p99_ms["chunk_delta_ns"]}


VLLM_PYTHON = [*_QUIET, HOME / "vllm/bin/vllm", "bench", "serve"]
PEERS = {
    "vllm-rs": Tool(
        lambda *at: [*_QUIET, HOME / "vllm/vllm-rs", "bench", "serve", *vllm_flags(*at)],
        _vllm_figures,
    ),
    "vllm-python": Tool(lambda *at: [*VLLM_PYTHON, *vllm_flags(*at)], _vllm_figures),
    "aiperf": Tool(_aiperf_command, _aiperf_figures),
}
if MLPERF.exists():
    PEERS["mlperf"] = Tool(_mlperf_command, _mlperf_figures)
