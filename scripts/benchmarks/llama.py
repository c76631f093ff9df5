"""llama.cpp and the small model, which scripts/fetch-test-servers puts in place."""

from pathlib import Path

from tests.support.programs import CACHE, cut_short, need, program

SMOL = CACHE / "smol"


def model(name: str, scratch: str) -> Path:
    """`name` is `whole`, or `cut` for its first two layers."""
    whole = SMOL / "model.gguf"
    need(whole.exists(), "the test model (run scripts/fetch-test-servers)")
    return cut_short(whole, Path(scratch)) if name == "cut" else whole


def serve_keys(path: Path) -> dict[str, str]:
    venv = Path(program("llama-server")).parents[1]
    return {"engine": "llamacpp", "model": str(path), "venv": str(venv)}
