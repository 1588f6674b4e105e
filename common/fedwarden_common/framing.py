"""Encodes and decodes the two messages that carry model bytes, without protobuf's copies.

A large message is its field's tag, the length as a three-byte varint, and the data. Protobuf
handles all other sizes.
"""

from fedwarden_proto.v1.federation_pb2 import Chunk, UploadPart

type FrameType = type[Chunk] | type[UploadPart]
_TAGS = {Chunk: 0x0A, UploadPart: 0x12}


def _encode_prefix(message_type: FrameType, size: int) -> bytes | None:
    if not 1 << 14 <= size < 1 << 21:
        return None
    return bytes((_TAGS[message_type], size & 0x7F | 0x80, size >> 7 & 0x7F | 0x80, size >> 14))


def encode_frame(message_type: FrameType, data: bytes) -> bytes:
    """Returns the serialized message of `message_type` that holds `data`."""
    prefix = _encode_prefix(message_type, len(data))
    return prefix + data if prefix else message_type(data=data).SerializeToString()


def decode_frame(message_type: FrameType, message: bytes) -> bytes | memoryview:
    """Returns the data in `message`. Raises `DecodeError` if it is not a `message_type`."""
    if message[:4] == _encode_prefix(message_type, len(message) - 4):
        return memoryview(message)[4:]
    return message_type.FromString(message).data
