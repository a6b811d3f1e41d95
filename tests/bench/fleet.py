"""Thousands of agents in one process: just enough of the native protocol to greet and send."""

import socket
import ssl
import struct
import zlib
from pathlib import Path


def number(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + number(value >> 7)


def sized(data: bytes) -> bytes:
    return number(len(data)) + data


class Agent:
    def __init__(self, context: ssl.SSLContext, port: int, index: int) -> None:
        self.index, self.sent = index, 0
        self.socket = context.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname="localhost")
        self.send(b"\0\1\1" + sized(b"host-%d" % index))

    def send(self, head: bytes, frame: bytes = b"") -> None:
        self.socket.sendall(struct.pack("<II", len(head), len(frame)) + head + frame)

    def log(self, category: bytes, lines: bytes) -> None:
        count = lines.count(b"\n")
        payload = sized(category) + bytes(8 + 3) + sized(lines)
        rest = struct.pack("<BBBII", 1, 0, 0, count, len(payload)) + sized(sized(category) + number(count)) + payload
        mark = number(self.index) + number(0) + number(self.sent) + number(zlib.crc32(rest))
        self.send(b"\2" + mark + number(self.sent) + b"\1\0\0", struct.pack("<I", zlib.crc32(rest)) + rest)
        self.sent += 1


def connect(tls: Path, port: int, count: int) -> list[Agent]:
    context = ssl.create_default_context(cafile=tls / "ca.pem")
    context.load_cert_chain(tls / "cert.pem", tls / "key.pem")
    return [Agent(context, port, index) for index in range(count)]
