"""An ONNX file without its large weights, which protobuf would copy twice.

This reads only protobuf's framing. Whatever it does not understand stays for the parser to judge.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

SMALLEST_HELD_BYTES = 1 << 14
TOKEN_BYTES = 16
BYTES_PER_FIELD = 1024
"""A file may have one field looked at for so many of its bytes. More would cost what they save."""

_PATH = (7, 5, 9)  # These are ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

Part = bytes | memoryview


class Outline(NamedTuple):
    message: bytes
    """The model, with a random token as the raw data of each large weight."""
    held: dict[bytes, memoryview]
    """The data that each token stands for, as a view of the file's content."""

    @classmethod
    def of(cls, content: Part) -> "Outline":
        held: dict[bytes, memoryview] = {}
        allowance = iter(range(len(content) // BYTES_PER_FIELD))

        def without_weights(message: memoryview, path: tuple[int, ...]) -> bytes:
            if not path:
                held[token := os.urandom(TOKEN_BYTES)] = message
                return token
            parts, done = list[Part](), 0
            for (number, size_at, start, stop), _ in zip(_fields(message), allowance, strict=False):
                if number == path[0] and stop - start >= SMALLEST_HELD_BYTES:
                    inner = without_weights(message[start:stop], path[1:])
                    parts += message[done:size_at], _encode_varint(len(inner)), inner
                    done = stop
            return b"".join((*parts, message[done:]))

        return cls(without_weights(memoryview(content), _PATH), held)


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where its size, its value and the next field begin."""
    stop = 0
    with suppress(IndexError, KeyError):  # The message has ended, or is damaged.
        while True:
            tag, size_at = _decode_varint(message, stop)
            number, kind = divmod(tag, 8)
            if kind == _SIZED:
                size, start = _decode_varint(message, size_at)
            elif kind == _VARINT:
                size, start = 0, _decode_varint(message, size_at)[1]
            else:
                size, start = _FIXED_BYTES[kind], size_at
            if (stop := start + size) > len(message):
                return
            yield number, size_at, start, stop


def _decode_varint(message: memoryview, start: int) -> tuple[int, int]:
    """The number that begins here, and where it ends."""
    number = 0
    for place in range(10):
        byte = message[start + place]
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, start + place + 1
    raise IndexError("a varint has 10 bytes at most")


def _encode_varint(number: int) -> bytes:
    digits = bytearray()
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes((*digits, number))
