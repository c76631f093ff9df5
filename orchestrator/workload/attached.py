"""Puts a row's images and sounds into its request."""

from collections.abc import Mapping
from typing import Any

from orchestrator.workload import media
from workers.model.session import Part, Step, content_parts
from workers.model.target import Json

_KINDS = ("image", "audio")


def attach(step: Step, cells: Mapping[Any, Any], folder: str, *, raw: bool) -> None:
    """`cells` are by kind. They go into the question, in place of any marks that stand for them."""
    added = [p for kind, cell in cells.items() for p in media.parts_of(kind, cell, folder, raw=raw)]
    if added:
        *earlier, last = [*step.messages()] or [{"role": "user"}]
        kept = [
            _unmarked(p) for p in content_parts(last.get("content")) if p.get("type") not in _KINDS
        ]
        step.parts = list[Part]([*earlier, last | {"content": kept + added}])
    for message in step.parts:
        if isinstance(message, dict) and isinstance(parts := message.get("content"), list):
            message["content"] = [each for part in parts for each in _loaded(part, folder)]


def _unmarked(part: Json) -> Json:
    return part | {"text": part["text"].replace("<image>", "").strip()} if "text" in part else part


def _loaded(part: Json, folder: str) -> list[Json]:
    """With what it names by a path read in."""
    kind = part.get("type")
    if kind in _KINDS and "source" not in part:
        return media.parts_of(kind, part.get(kind) or part, folder)
    url = part["image_url"] if kind == "image_url" else ""
    url = url.get("url", "") if isinstance(url, dict) else url
    return media.parts_of("image", url, folder) if url and ":" not in url[:8] else [part]
