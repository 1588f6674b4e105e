import random

import pytest

from fedwarden_common.framing import decode_frame, encode_frame
from fedwarden_proto.v1.federation_pb2 import Chunk, UploadPart


@pytest.mark.parametrize("message_type", [Chunk, UploadPart])
@pytest.mark.parametrize("size", [1, 2**14 - 1, 2**14, 99_999, 2**20, 2**21 - 1, 2**21])
def test_framing_matches_the_protobuf_encoding(message_type, size):
    data = random.Random(size).randbytes(size)
    message = message_type(data=data).SerializeToString()
    assert encode_frame(message_type, data) == message
    assert decode_frame(message_type, message) == data
