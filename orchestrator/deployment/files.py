"""Digests of the weights and templates that our own servers load, where the driver can see them."""

from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from orchestrator.scenario.flags import flags_in, pools_of
from orchestrator.scenario.schema import Serve

_FLAGS = ("--chat-template", "--chat-template-file", "--model", "--model-path", "-m")
_OF_A_MODEL = (".json", ".jinja", ".safetensors", ".gguf", ".bin")
_MOST_BYTES = 1 << 20  # a larger file is known by its size and its start


def served_files(serve: Serve) -> dict[str, str]:
    """By the key or the flag that names each file or folder."""
    given = [*serve.command, *(word for pool in pools_of(serve) for word in pool.args)]
    paths = {flag: path for flag, path in flags_in(given).items() if flag in _FLAGS}
    found = {}
    for name, path in (paths | {"serve.model": serve.model or ""}).items():
        with suppress(OSError, ValueError):  # it may be a name, or exist only on the servers' nodes
            if path and (digest := _digest(Path(path))):
                found[name] = digest
    return found


def _digest(path: Path) -> str | None:
    files = [each for each in sorted(path.glob("*")) if each.suffix in _OF_A_MODEL]
    files, digest = [path] if path.is_file() else files, blake2b(digest_size=8)
    for each in files:
        with each.open("rb") as file:
            digest.update(b"%d %b" % (each.stat().st_size, file.read(_MOST_BYTES)))
    return digest.hexdigest() if files else None
