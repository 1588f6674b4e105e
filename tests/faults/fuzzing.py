"""Seeded mutators, and fuzz targets that run in a process with resource limits."""

import json
import random
import resource
from base64 import encodebytes, urlsafe_b64encode
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from fedwarden_common.credentials import CoordinatorConfig
from fedwarden_common.errors import FedwardenError
from fedwarden_common.files import compute_file_digest
from fedwarden_common.identity import DER, generate_key
from fedwarden_common.quantization import quantize_weights
from fedwarden_common.tensors import TensorFile
from fedwarden_common.tokens import decode_token
from fedwarden_server.engine.admission import Admission, Upload
from fedwarden_server.engine.update_validation import UpdateRejectedError
from fedwarden_server.identity.invitations import parse_requested_key
from fedwarden_server.storage.directory import RunDirectory

MAX_MEMORY_BYTES = 1 << 30
# Substrings that would reveal the coordinator's internals.
INTERNAL_MARKERS = ("Traceback", "Error", "Exception", "<class", ".py", "/tmp", "sqlite", "0x7")
EDGE_VALUES = (0, 1, -1, 255, 2**31, 2**32, 2**63 - 1, 2**63, 2**64 - 1, 2**64, 10**400, 0.5, 1e300)
UNUSUAL_VALUES = (
    *EDGE_VALUES,
    None,
    True,
    "",
    "F32",
    "F8_E5M2",
    "\ud800",
    "\0\n",
    [],
    {},
    [[0]],
    {"F32": None},
)


def set_resource_limits(seconds=600):
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))


def assert_no_internals(reply):
    assert len(reply) < 500
    assert not [marker for marker in INTERNAL_MARKERS if marker in reply], reply
    reply.encode()  # protobuf accepts only valid UTF-8


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(data) + 1)
        stop = start + rng.choice([0, 1, 1, 1, 8, len(data)])
        data[start:stop] = rng.choice(
            [
                b"",
                rng.randbytes(1),
                bytes(byte ^ 1 << rng.randrange(8) for byte in data[start:stop]),
                b"\xff" * min(10, stop - start),
                data[start:stop] * 2,
            ]
        )
    return bytes(data)


def mutate_json(value, rng):
    """Returns `value` with one element changed, which tests more than the JSON syntax check."""
    if not (isinstance(value, dict | list) and value and rng.random() < 0.8):
        return rng.choice(
            [*UNUSUAL_VALUES, *[list(value.values())] * 9]
            if isinstance(value, dict)
            else UNUSUAL_VALUES
        )
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (roll := rng.random()) < 0.7:
        value[key] = mutate_json(value[key], rng)
    elif roll < 0.8:
        del value[key]
    elif isinstance(value, dict):
        value[rng.choice(["__metadata__", "\ud800", "\0", "x" * 9999])] = value[key]
    else:
        value += [rng.choice(EDGE_VALUES)] * rng.choice([1, 99])
    return value


def corrupt_update(valid, rng):
    length = int.from_bytes(valid[:8], "little")
    header, body = valid[8 : 8 + length], valid[8 + length :]
    match rng.randrange(8):
        case 0:
            return mutate_bytes(valid, rng)
        case 1:
            return (rng.choice(EDGE_VALUES[:9]) % 2**64).to_bytes(8, "little") + header + body
        case 2:
            header = mutate_bytes(header, rng)
        case 3:
            header = header.replace(b'"shape"', b'"x":' + b"[" * 9999 + b"]" * 9999 + b',"shape"')
        case _:
            header = json.dumps(mutate_json(json.loads(header), rng)).encode()
    return len(header).to_bytes(8, "little") + header + body


def fuzz_updates(count, root, base):
    directory, rng, results = RunDirectory(root), random.Random(1), set()
    layout, path = directory.manifest.layout, Path(directory.incoming, "update")
    quantize_weights(layout, TensorFile(base), path)
    valid = {False: base.read_bytes(), True: path.read_bytes()}
    for index in range(count):
        compact = index % 4 == 0
        path.write_bytes(corrupt_update(valid[compact], rng))
        upload = Upload("a", 1, compute_file_digest(path), 1, compact=compact)
        result = Admission(None, base).validate_update(upload, path, layout)
        if isinstance(result, UpdateRejectedError):
            assert_no_internals(str(result))
            results.add(result.refusal)
        else:  # an accepted update must be readable
            accepted = TensorFile(result.path)
            assert all(
                accepted.read_tensor(s.name).shape == s.shape for s in layout.exchanged_tensors
            )
            assert 0 <= result.norm < 1e16
            results.add("accepted")
    assert results >= {"accepted", "malformed", "wrong_tensors"}


def fuzz_tokens(count, token):
    rng, valid = random.Random(2), decode_token(token).SerializeToString()
    for index in range(count):
        text = mutate_bytes(token.encode(), rng).decode("latin-1")
        if index % 2:
            text = "fw1_" + urlsafe_b64encode(mutate_bytes(valid, rng)).decode()
        with suppress(FedwardenError):
            assert CoordinatorConfig.from_token(decode_token(text), ()).hosts


def fuzz_requests(count):
    rng, builder = random.Random(3), x509.CertificateSigningRequestBuilder(x509.Name([]))
    key, sha = generate_key(), hashes.SHA256()
    other_key_requests = [
        builder.sign(ec.generate_private_key(ec.SECP384R1()), sha),
        builder.sign(rsa.generate_private_key(65537, 1024), sha),
        builder.sign(ed25519.Ed25519PrivateKey.generate(), None),
    ]
    valid = [
        request.public_bytes(DER) for request in [builder.sign(key, sha)] * 5 + other_key_requests
    ]
    pem_template = b"-----BEGIN CERTIFICATE REQUEST-----\n%s-----END CERTIFICATE REQUEST-----\n"
    assert parse_requested_key(pem_template % encodebytes(valid[0])) == key.public_key()
    for index in range(count):
        der = rng.choice(valid)
        pem = pem_template % encodebytes(mutate_bytes(der, rng) if index % 4 else der)
        parsed_key = parse_requested_key(pem if index % 4 else mutate_bytes(pem, rng))
        assert parsed_key is None or parsed_key == key.public_key()


def run_with_resource_limits(fuzz, count, *arguments):
    set_resource_limits(seconds=10 + count // 200)
    fuzz(count, *arguments)
