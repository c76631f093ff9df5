"""Images and sounds: those that a file names, and the stocks from which fresh ones are made."""

import io
import math
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from orchestrator.console import one_line
from orchestrator.errors import InputError
from orchestrator.scenario.schema import Source
from orchestrator.scenario.secrets import mask_url
from orchestrator.store.folder import locate, reason_for
from orchestrator.workload.cells import from_json
from orchestrator.workload.draws import BLOCK, any_numbers, by_position
from orchestrator.workload.rows import BadRow
from workers.dialects.transcription import wav_head
from workers.model.media import LEAST_TILES, TILES, Medium, Stock
from workers.model.target import Json

_SIDE, _SECONDS = 1024, 10.0  # by default
_CELL = 16  # pixels a side, of the blocks in which a JPEG is coded
_MOST_FILE_BYTES = 50 << 20
_RECENT = 64  # a repeat is of one of the last so many, which a server's cache may still hold
_SENT_AS_IT_IS = ("JPEG", "PNG", "WEBP", "GIF")
_SOUNDS = {b"RIFF": "wav", b"fLaC": "flac", b"OggS": "ogg", b"ID3": "mp3", b"\xff": "mp3"}
_SOUNDS |= {b"\x1aE": "webm", b"\0\0\0": "m4a"}
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{64,}={0,2}\s*")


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
    # Base64 joins in threes, and a marker may have any number of 0xFF before it.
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
    """Its headers, and its coded pixels."""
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
    count, rest = divmod(samples - 2, each)  # the header takes two, to end on a three
    encode: Any = bytes if raw else b64encode
    head, tiles = encode(wav_head(samples) + bytes(4)), [encode(wave.tobytes()) for wave in waves]
    return Stock("audio", head, tiles, count, [b""], encode(bytes(2 * rest)), base64=not raw)


def parts_of(kind: str, cell: Any, folder: str, *, raw: bool = False) -> list[Json]:
    """A cell's images or sounds, as parts of a message. A URL is left for the server to fetch."""
    cell = from_json(cell) if isinstance(cell, str) and cell.startswith(("[", "{")) else cell
    if isinstance(cell, list):
        return [part for each in cell if each for part in parts_of(kind, each, folder, raw=raw)]
    if isinstance(cell, dict):
        inner = next(
            (cell[n] for n in ("bytes", "path", "url", "src", "contents") if cell.get(n)), None
        )
        return parts_of(kind, inner or 0, folder, raw=raw)
    if isinstance(cell, str) and re.match(r"https?://", cell, re.I):
        if raw:
            raise BadRow(f"this API takes a sound's file, not its URL; download {mask_url(cell)}.")
        return [{"type": f"{kind}_url", f"{kind}_url": {"url": cell}}]
    if isinstance(cell, str) and cell.startswith("data:image/"):
        return [{"type": "image_url", "image_url": {"url": cell}}]
    data = cell if isinstance(cell, bytes) else _content(kind, cell, folder)
    return [_image_part(data) if kind == "image" else _sound_part(data, raw)]


def _content(kind: str, cell: Any, folder: str) -> bytes:
    if isinstance(cell, Image.Image):
        cell.convert("RGB").save(file := io.BytesIO(), "PNG")
        return file.getvalue()
    if not isinstance(cell, str):
        raise BadRow(f"its {kind} must be a path, a URL or the file's bytes.")
    if cell.startswith("data:") or (len(cell) > 255 and _BASE64.fullmatch(cell)):
        return b64decode(cell.rpartition(",")[2] + "==")
    name = cell.strip().removeprefix("file://").replace("\\", "/")
    places = [name] if "://" in name or name.startswith(("/", "~")) else [f"{folder}/{name}", name]
    for place in places:
        try:
            filesystem, path = locate(place)
            with filesystem.open_input_stream(path, compression=None) as file:
                data = file.read(_MOST_FILE_BYTES + 1)
        except (OSError, InputError) as error:
            reason = reason_for(error) if isinstance(error, OSError) else str(error)
            continue
        if len(data) > _MOST_FILE_BYTES:
            raise BadRow(f"its {kind} is past the limit of {_MOST_FILE_BYTES >> 20} MB.")
        return bytes(data)
    raise BadRow(
        f"cannot read its {kind} {one_line(mask_url(places[0]))}: {reason}. To send the rows without, "
        f"set dataset.fields.{kind}=none."
    )


def _image_part(data: bytes) -> Json:
    try:
        image = Image.open(io.BytesIO(data))
        if (kind := (image.format or "").replace("MPO", "JPEG")) not in _SENT_AS_IT_IS:
            return _image_part(_content("image", image, ""))
    except (UnidentifiedImageError, OSError, Image.DecompressionBombError):
        raise BadRow("its image is not in a format that Pillow reads, or is too large.") from None
    url = f"data:image/{kind.lower()};base64,{b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _sound_part(data: bytes, raw: bool) -> Json:
    if not (
        kind := next((kind for start, kind in _SOUNDS.items() if data.startswith(start)), None)
    ):
        raise BadRow("its audio is not WAV, FLAC, Ogg, MP3, M4A or WebM.")
    sound = {"data": data if raw else b64encode(data).decode(), "format": kind}
    return {"type": "input_audio", "input_audio": sound}
