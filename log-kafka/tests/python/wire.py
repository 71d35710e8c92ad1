"""Bare requests, to see what client libraries hide: versions, and how each batch is compressed."""

import socket
import struct
from typing import NamedTuple

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
FETCH, API_VERSIONS = 1, 18


class Fetched(NamedTuple):
    error: int
    high_watermark: int
    codecs: list[str]


def call(port, api, version, body):
    request = struct.pack(">hhih", api, version, 0, -1) + body  # correlation id 0, no client id
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        with connection.makefile("rb") as stream:
            return stream.read(int.from_bytes(stream.read(4)))[4:]


def api_versions(port, version=0, body=b""):
    """The error, and each request's oldest and newest version."""
    response = call(port, API_VERSIONS, version, body)
    offers = struct.iter_unpack(">hhh", response[6:])
    return int.from_bytes(response[:2]), {api: (oldest, newest) for api, oldest, newest in offers}


def fetch(port, topic, partition, limit=32 << 20):
    """Reads a partition from offset 0 with version 10, the first that may carry zstd."""
    name = topic.encode()
    request = struct.pack(">iiiibii", -1, 0, 0, limit, 0, 0, -1)  # no wait, no session
    request += struct.pack(">ih", 1, len(name)) + name
    request += struct.pack(">iiiqqii", 1, partition, -1, 0, -1, limit, 0)
    response = call(port, FETCH, 10, request)

    layout, at = ">ihqqqi", 20 + len(name)
    _, error, high_watermark, _, _, aborted = struct.unpack_from(layout, response, at)
    at += struct.calcsize(layout) + 16 * max(aborted, 0) + 4
    codecs = []
    while at < len(response):
        _, length, _, _, _, attributes = struct.unpack_from(">qiibIh", response, at)
        codecs.append(CODECS[attributes & 7])
        at += 12 + length
    return Fetched(error, high_watermark, codecs)
