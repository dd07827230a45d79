"""JPEG with over 8 bits a sample, which neither Pillow nor pydicom's decoders take."""

import struct
from typing import NamedTuple

import imagecodecs
import numpy as np

_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"


class JpegHeader(NamedTuple):
    bits: int
    rows: int
    columns: int
    channels: int


def jpeg_header(stream: bytes) -> JpegHeader:
    place = 2
    while stream[place + 1] not in _FRAME_MARKERS:
        is_fill = stream[place + 1] == 0xFF
        place += 1 if is_fill else 2 + int.from_bytes(stream[place + 2 : place + 4])
    return JpegHeader(*struct.unpack_from(">BHHB", stream, place + 4))


def decode_jpeg(stream: bytes, colours: str | None = None) -> np.ndarray:
    """Grey or RGB. `colours` names the stored colour space, where a container knows it."""
    if stream.rfind(_END_OF_IMAGE) < stream.rfind(_START_OF_SCAN):
        raise EOFError("libjpeg would fill in the missing part with grey")
    return imagecodecs.jpeg8_decode(stream, colorspace=colours)
