"""Encodes the tiles from which clients assemble unique images and sounds."""

import io
import math
import re
from base64 import b64encode
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from orchestrator.prompts.draws import BLOCK, any_numbers, by_position
from orchestrator.scenario.schema import Source
from workers.dialects.transcription import wav_head
from workers.model.media import LEAST_TILES, TILES, Medium, Stock

_SIDE, _SECONDS = 1024, 10.0  # by default
_CELL = 16  # pixels a side, of the blocks in which a JPEG is coded
_RECENT = 64  # a repeat copies one of this many latest items, which the server may still cache


class Repeats:
    """Which earlier position each one repeats, if any."""

    def __init__(self, share: float, seed: int, purpose: str) -> None:
        self._repeats = by_position(
            seed, f"repeat/{purpose}", lambda rng: rng.random(BLOCK) < share
        )
        self._draw, self._all = by_position(seed, f"earlier/{purpose}", any_numbers), share == 1

    def original(self, position: int) -> int:
        while position and self._repeats(position) and not self._all:
            position -= 1 + self._draw(position) % min(position, _RECENT)
        return 0 if self._all else position


class Attachments:
    """The generated media of each session."""

    def __init__(self, source: Source, seed: int, name: str, *, uploads: bool) -> None:
        images, audio, own = source.images, source.audio, source.generated
        shaped = images.width or images.height or images.sizes or (own and images.repeat_share)
        self._images = int(bool(shaped)) if images.count is None else images.count
        sounded = audio.seconds or (own and (uploads or audio.repeat_share))
        self._sounds = int(bool(sounded)) if audio.count is None else audio.count
        size = f"{images.width or images.height or _SIDE}x{images.height or images.width or _SIDE}"
        sizes = (images.sizes or {size: 1}) if self._images else {}
        self.stocks = [_image_stock(*map(int, size.split("x"))) for size in sizes]
        self.stocks += [_sound_stock(audio.seconds or _SECONDS, uploads)] if self._sounds else []
        shares = np.array([*sizes.values()]) / (sum(sizes.values()) or 1)
        self._size = by_position(
            seed, f"size/{name}", lambda r: r.choice(len(shares), BLOCK, p=shares)
        )
        self._image_repeats = Repeats(images.repeat_share, seed, f"image/{name}")
        self._sound_repeats = Repeats(audio.repeat_share, seed, f"audio/{name}")

    def at(self, position: int) -> Iterator[Medium]:
        for serial in range(position * self._images, (position + 1) * self._images):
            original = self._image_repeats.original(serial)
            yield Medium(self._size(original), original)
        for serial in range(position * self._sounds, (position + 1) * self._sounds):
            yield Medium(len(self.stocks) - 1, self._sound_repeats.original(serial))


def _image_stock(width: int, height: int) -> Stock:
    """Soft noise, which comes to about as many bytes as a photograph."""
    columns, rows = math.ceil(width / _CELL), math.ceil(height / _CELL)
    per_tile = columns if rows >= 2 * LEAST_TILES else 1
    noise = np.random.default_rng(0).integers(
        256, size=(2 * TILES, 2 * per_tile, 3), dtype=np.uint8
    )
    sheet = Image.fromarray(noise).resize(
        (_CELL * per_tile, _CELL * TILES), Image.Resampling.BICUBIC
    )
    tiles = re.split(rb"\xff[\xd0-\xd7]", _jpeg(sheet, per_tile)[1])
    head = _jpeg(Image.new("RGB", (width, height)), per_tile)[0]
    # Base64 pieces can be joined only at multiples of 3 bytes. JPEG allows 0xFF padding before a marker.
    head = head[:2] + b"\xff" * (-len(head) % 3) + head[2:]
    return Stock(
        "image",
        b"data:image/jpeg;base64," + b64encode(head),
        [b64encode(tile + b"\xff" * (-len(tile) % 3)) for tile in tiles],
        columns * rows // per_tile,
        [b64encode(bytes([0xFF, 0xFF, 0xD0 + number])) for number in range(8)],
        b64encode(b"\xff\xd9"),
    )


def _jpeg(image: Image.Image, per_tile: int) -> tuple[bytes, bytes]:
    """Encode an image, and return the JPEG's headers and its scan data."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85, subsampling="4:2:0", restart_marker_blocks=per_tile)
    data, at, marker = file.getvalue(), 2, 0
    while marker != 0xDA:  # the start of the scan
        marker, at = data[at + 1], at + 2 + int.from_bytes(data[at + 2 : at + 4])
    return data[:at], data[at:-2]


def _sound_stock(seconds: float, raw: bool) -> Stock:
    """Hums of random pitch, 25 ms each."""
    each, samples, rng = 399, round(seconds * 16_000), np.random.default_rng(0)
    phases = rng.uniform(0.04, 0.4, (TILES, 1)) * np.arange(each)
    waves = (8000 * np.sin(phases) * np.hanning(each) + rng.normal(0, 100, phases.shape)).astype(
        "<i2"
    )
    count, rest = divmod(samples - 2, each)  # two samples pad the header to 48 bytes, for base64
    encode: Any = bytes if raw else b64encode
    head, tiles = encode(wav_head(samples) + bytes(4)), [encode(wave.tobytes()) for wave in waves]
    return Stock("audio", head, tiles, count, [b""], encode(bytes(2 * rest)), base64=not raw)
