"""Fresh images and sounds, made without an encoder.

Engines cache media by content, so each must differ, but encoding one would hold a client's loop for
tens of milliseconds. So the driver encodes a stock of tiles beforehand, even into base64: strips of
a JPEG between its restart markers, or stretches of a WAV. A client only picks tiles and joins them.
The first few spell out the serial number, so no two results are alike.
"""

from hashlib import blake2b, shake_128
from itertools import chain, cycle

from msgspec import Struct

from workers.model.target import Json

TILES = 256
LEAST_TILES = 4  # in one image or sound


class Medium(Struct, array_like=True, frozen=True, tag=2):
    stock: int  # an index into `Sender.stocks`
    serial: int


class Stock(Struct, frozen=True):
    kind: str  # "image" or "audio"
    head: bytes
    tiles: list[bytes]
    count: int
    joints: list[bytes]  # the separators between tiles, used in rotation
    tail: bytes
    base64: bool = True

    def part(self, salt: str, serial: int) -> Json:
        """The image or sound with this serial number, as a part of a chat message."""
        origin = int.from_bytes(blake2b(salt.encode(), digest_size=LEAST_TILES).digest())
        picks = ((origin + serial) % TILES**LEAST_TILES).to_bytes(LEAST_TILES, "little")
        picks += shake_128(f"{salt}/{serial}".encode()).digest(self.count - LEAST_TILES)
        pieces = [self.head, *chain(*zip(map(self.tiles.__getitem__, picks), cycle(self.joints)))]
        pieces[-1] = self.tail
        data = b"".join(pieces).decode() if self.base64 else b"".join(pieces)
        if self.kind == "image":
            return {"type": "image_url", "image_url": {"url": data}}
        return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
