"""Finds a model's weights on this node or on the Hub, and their size. It downloads nothing.

Run as a script in the engine's environment, since the Hub's client reads that as it is imported.
Its arguments are the fields of `Wanted`, as JSON, and it prints `Weights`.
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

_HUB_S = 8
_REFUSED = (401, 403, 404)


class Wanted(Struct, frozen=True):
    model: str
    revision: str | None = None
    folder: str | None = None  # in place of the Hub's usual cache


class Weights(Struct, frozen=True):
    size: int | None = None  # in bytes; at 16 bits, if they are stored in 32
    to_fetch: int = 0
    problem: str | None = None
    unchecked: str | None = None


def is_path(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or model.endswith(".gguf") or model.count("/") > 1


def find(wanted: Wanted) -> Weights:
    if (path := Path(wanted.model)).exists():
        return _in_folder(path) or Weights(
            unchecked=f"{path} has no weights in a form that we know"
        )
    import huggingface_hub as hub
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(wanted.folder or HF_HUB_CACHE)
    with suppress(OSError, ValueError):
        config = hub.try_to_load_from_cache(wanted.model, "config.json", cache, wanted.revision)
        if isinstance(config, str) and (cached := _in_folder(Path(config).parent)):
            return cached
    try:
        listed = hub.model_info(
            wanted.model, revision=wanted.revision, files_metadata=True, timeout=_HUB_S
        )
        sizes = _of_weights({each.rfilename: each.size or 0 for each in listed.siblings})
        for name in list(sizes)[:1]:  # anyone may list a gated model
            url = hub.hf_hub_url(wanted.model, name, revision=wanted.revision)
            hub.get_hf_file_metadata(url, timeout=_HUB_S)
    except Exception as error:  # the client's errors have no common class
        return _not_fetched(wanted.model, cache, error)
    size = sum(sizes.values())
    repository = cache / f"models--{wanted.model.replace('/', '--')}"
    to_fetch = size - sum(each.stat().st_size for each in repository.glob("blobs/*"))
    free = shutil.disk_usage(next(each for each in (cache, *cache.parents) if each.exists())).free
    if to_fetch > free:
        return Weights(
            problem=f"{wanted.model} has {to_fetch / 1e9:,.0f} GB to fetch, and the disk of {cache} "
            f"has {free / 1e9:,.0f} GB free. Set serve.env.HF_HOME to a larger one."
        )
    kinds = getattr(listed.safetensors, "parameters", None) or {}
    return Weights((size // 2 if set(kinds) == {"F32"} else size) or None, max(0, to_fetch))


def _not_fetched(model: str, cache: Path, error: Exception) -> Weights:
    status = getattr(getattr(error, "response", None), "status_code", None)
    missing = f"{model} is no folder, its weights are not in {cache}, and"
    if status in _REFUSED:
        return Weights(
            problem=f"{missing} the Hub answered {status}. Check the name. A gated or private model "
            "needs serve.env.HF_TOKEN, since a cluster's nodes do not get your shell's."
        )
    if status or "Timeout" in type(error).__name__:  # it may answer the engine
        return Weights(unchecked=f"the Hub gave no listing of {model} ({status or 'timed out'})")
    return Weights(
        problem=f"{missing} the Hub cannot be asked ({type(error).__name__}). Download them on this "
        "node first, or point serve.env.HF_HOME to where they are."
    )


def _in_folder(path: Path) -> Weights | None:
    """None if any are missing, as after a download that was cut off."""
    if path.is_file():
        return Weights(path.stat().st_size)
    sizes = _of_weights(
        {each.name: each.stat().st_size for each in path.iterdir() if each.exists()}
    )
    with suppress(OSError, ValueError, KeyError):
        index = json.loads((path / "model.safetensors.index.json").read_bytes())
        has_shards = any(name.startswith("model-") for name in sizes)
        if has_shards and not all((path / name).exists() for name in index["weight_map"].values()):
            return None
    is_wide = False
    with suppress(OSError, ValueError, AttributeError):
        config = json.loads((path / "config.json").read_bytes())
        is_wide = (config.get("dtype") or config.get("torch_dtype")) == "float32"
    return Weights(sum(sizes.values()) // (2 if is_wide else 1)) if sizes else None


def _of_weights(sizes: dict[str, int]) -> dict[str, int]:
    """A repository may hold the same weights in several forms."""
    for suffix, consolidated in ((".safetensors", False), (".safetensors", True), (".bin", False)):
        if own := {
            name: size
            for name, size in sizes.items()
            if name.endswith(suffix)
            and "/" not in name
            and ("consolidated" in name) == consolidated
        }:
            return own
    return {}


if __name__ == "__main__":
    print(msgspec.json.encode(find(msgspec.json.decode(sys.argv[1], type=Wanted))).decode())
