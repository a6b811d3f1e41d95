"""Clients that ask too much are refused, in bounded memory, while others are served."""

import contextlib
import resource
import socket
import struct
import zlib

import pytest
from rig import append, free_port, network, numbered, wait_for

MIB = 1 << 20
#: For each protocol, the beginning of a message of 30 MiB.
OPENINGS = {
    "netcat": b"",
    "syslog": b"31457280 <1>",
    "scribe": struct.pack(">I", 30 * MIB),
    "avro": struct.pack(">III", 1, 1, 30 * MIB),
    "redis": b"*3\r\n$3\r\nLOG\r\n$1\r\nc\r\n$31457280\r\n",
    "otlp": b"POST /v1/logs HTTP/1.1\r\nHost: h\r\nContent-Type: application/json\r\nContent-Length: 31457280\r\n\r\n",
}


def connect(rig, port):
    rig.closers.append(socket.create_connection(("127.0.0.1", port), timeout=0.2))
    return rig.closers[-1]


def started(rig, source):
    port, plain = free_port(), free_port()
    sources = [source | {"listen": port}, {"type": "netcat", "listen": plain, "ack": True, "name": "plain"}]
    return rig.agent(sources, {"type": "null"}).start(), port, plain


def is_served(rig, port):
    client = connect(rig, port)
    client.settimeout(10)
    client.sendall(b"hello\n")
    return client.recv(10) == b"OK\n"


@pytest.mark.parametrize("kind", OPENINGS)
def test_forty_large_messages_that_never_end(rig, kind):
    agent, port, plain = started(rig, {"type": kind})
    message = OPENINGS[kind] + b"x" * (20 * MIB)
    for number in range(40):
        client = connect(rig, port)
        # The first few fit, and must go through however slow the machine is.
        client.settimeout(30 if number < 3 else 0.2)
        with contextlib.suppress(*[OSError] * (number >= 3)):
            client.sendall(message)
    assert is_served(rig, plain) and agent.proc("VmHWM") < 300 << 10


def test_a_deflate_bomb(rig):
    agent, port, plain = started(rig, {"type": "avro", "compression": "deflate"})
    packer, client = zlib.compressobj(1), connect(rig, port)
    bomb = packer.compress(struct.pack(">II", 1, 500))
    bomb += b"".join(packer.compress(struct.pack(">I", MIB) + bytes(MIB)) for _ in range(500)) + packer.flush()
    client.settimeout(10)
    with contextlib.suppress(ConnectionError):
        client.sendall(bomb)
        assert len(client.makefile("rb").read()) < 100
    assert is_served(rig, plain) and agent.proc("VmHWM") < 150 << 10


def test_a_flood_of_silent_connections_does_not_stop_a_collector(rig, request):
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(usual[0], 4096), usual[1]))
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, usual))
    collector = rig.collector().start(descriptors=512)
    agent = rig.agent(store=network(collector)).start()
    wait_for(lambda: collector.status("--hosts")["hosts"])
    for _ in range(1500):
        with contextlib.suppress(TimeoutError):
            connect(rig, collector.port)
    append(rig.input, numbered(0, 1000))
    collector.expect(numbered(0, 1000))
    agent.stop()
    append(rig.input, numbered(1000, 2000))
    agent.start()
    collector.expect(numbered(0, 2000))
    assert collector.proc("VmHWM") < 100 << 10
