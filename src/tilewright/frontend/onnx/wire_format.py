"""Takes one field out of a serialized protobuf message without copying it, which protobuf's own parser cannot do."""

from google.protobuf.message import DecodeError

_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}
"""The size of a value of each other wire type."""
_MAX_VARINT_BYTES = 10


def split_field(message: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """Returns a message without one of its length-delimited fields, and the content of each occurrence of that."""
    others = []
    contents = []
    position = 0
    while position < len(message):
        tag, start = _varint(message, position)
        field, wire_type = divmod(tag, 8)
        if wire_type == _LENGTH_DELIMITED:
            length, start = _varint(message, start)
            end = start + length
        elif wire_type == _VARINT:
            _, end = _varint(message, start)
        elif wire_type in _FIXED_BYTES:
            end = start + _FIXED_BYTES[wire_type]
        else:
            raise DecodeError(f"a field has the unknown wire type {wire_type}")
        if end > len(message) or not field:
            raise DecodeError("a field has no number, or runs past the end")
        if (field, wire_type) == (number, _LENGTH_DELIMITED):
            contents.append(message[start:end])
        else:
            others.append(message[position:end])
        position = end
    return b"".join(others), contents


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """Returns the number at a position, and the position after it."""
    value = 0
    for count, byte in enumerate(message[start : start + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DecodeError("a number has no end")
