"""Scribe's protocol, against its Python client and a server that Thrift generates."""

import builtins
import importlib
import socket
import subprocess
import threading
from pathlib import Path

import pytest
from rig import append, file, free_port, network, numbered, tail, wait_for

scribe = pytest.importorskip("scribe.scribe", reason="tests/run installs Scribe's client")
from thrift.protocol import TBinaryProtocol  # noqa: E402
from thrift.server import TServer  # noqa: E402
from thrift.Thrift import TApplicationException  # noqa: E402
from thrift.transport import TSocket, TTransport  # noqa: E402

# The client still uses this name from Python 2.
builtins.xrange = range
BY_CATEGORY = file("out/{category}")


def connect(port, strict=False):
    transport = TTransport.TFramedTransport(TSocket.TSocket("127.0.0.1", port))
    transport.open()
    return scribe.Client(TBinaryProtocol.TBinaryProtocol(transport, strictRead=False, strictWrite=strict))


def log(client, *pairs):
    return client.Log([scribe.LogEntry(*pair) for pair in pairs])


@pytest.mark.parametrize("strict", [False, True])
def test_ok_means_on_disk_and_fb303_answers(rig, strict):
    port = free_port()
    agent = rig.agent({"type": "scribe", "listen": port, "category": "blank"}, BY_CATEGORY).start()
    client = connect(port, strict)
    assert log(client) == 0 and log(client, ("a", "1\n2"), ("b", "é"), ("a", ""), ("", "3")) == 0
    assert (client.getStatus(), client.getStatusDetails(), client.getName()) == (2, "", "Scribe")
    assert client.getVersion() == "2.2" and client.aliveSince() > 0 and client.getOptions() == {}
    assert client.getCounters()["a:received good"] == 2 and client.getCounter("scribe_overall:received good") == 4
    with pytest.raises(TApplicationException):
        client.getCpuProfile(1)
    assert log(client, ("a", "last")) == 0
    agent.kill()
    agent.once()
    assert {path.name: path.read_text() for path in agent.files()} == {
        "a": "1\n2\n\nlast\n",
        "b": "é\n",
        "blank": "3\n",
    }


@pytest.mark.parametrize("why", ["rate_limit", "spool"])
def test_try_later_takes_nothing(rig, why):
    port, source = free_port(), {"rate_limit": 100} if why == "rate_limit" else {}
    agent = rig.agent({"type": "scribe", "listen": port, **source}, network(free_port(), protocol="scribe"))
    agent.configure(spool={"max_size": "1GiB" if source else "20KiB"}).start()
    client = connect(port)
    accepted = [n for n in range(20) if log(client, *[("c", f"{n} {'x' * 100}")] * 100) == 0]
    assert 0 < len(accepted) < 10
    agent.reload(store=[BY_CATEGORY])
    agent.expect(b"".join(f"{n} {'x' * 100}\n".encode() * 100 for n in accepted))
    wait_for(lambda: log(client, ("c", "again")) == 0)


def test_remote_control_is_refused_unless_enabled(rig):
    port = free_port()
    agent = rig.agent({"type": "scribe", "listen": port}).start()
    client = connect(port)
    client.shutdown()
    client.reinitialize()
    assert client.getStatus() == 2 and "remote_control" in agent.log() and "reloaded" not in agent.log()
    agent.reload(source=[{"type": "scribe", "listen": port, "remote_control": True}])
    client = connect(port)
    client.reinitialize()
    wait_for(lambda: agent.log().count("reloaded") == 2)
    client.shutdown()
    assert agent.process.wait(5) == 0


@pytest.mark.parametrize("kind", ["scribe", "avro", "redis"])
def test_nonsense_and_oversize_close_only_their_connection(rig, kind):
    port = free_port()
    central = rig.agent({"type": kind, "listen": port, "max_request_size": "2MiB"}, name="central").start()
    agent = rig.agent(store=network(port, protocol=kind)).start()
    huge = {"scribe": b"\x7f\0\0\0", "avro": b"\0\0\0\0\0\0\0\1\x7f\0\0\0", "redis": b"*1\r\n$2000000000\r\n"}[kind]
    for nonsense in [huge, b"POST / HTTP/1.1\r\nHost: a\r\n\r\n", b"*\xff" * 20]:
        with socket.create_connection(("127.0.0.1", port), timeout=10) as client:
            client.sendall(nonsense)
            assert client.makefile("rb").read()[:4] in (b"", b"-ERR")
    append(rig.input, numbered(0, 50_000))
    central.expect(numbered(0, 50_000))
    assert "max_request_size" in central.log() and "WARN store" not in agent.log()


def test_to_a_generated_server_that_is_busy_and_then_away(rig, monkeypatch):
    idl = Path(__file__).parent / "legacy/scribe.thrift"
    subprocess.run(["thrift", "--gen", "py:no_utf8strings", "-out", rig.dir, idl], check=True)
    (rig.dir / "scribe").rename(rig.dir / "generated")
    monkeypatch.syspath_prepend(rig.dir)
    port, standby, received, answers = free_port(), free_port(), [], iter([1, 1, 0, 1])

    class Handler:
        def Log(self, entries):
            if (answer := next(answers, 0)) == 0:
                received.extend((entry.category, entry.message) for entry in entries)
            return answer

    server = TServer.TThreadedServer(
        importlib.import_module("generated.Receiver").Processor(Handler()),
        TSocket.TServerSocket("127.0.0.1", port),
        TTransport.TFramedTransportFactory(),
        TBinaryProtocol.TBinaryProtocolFactory(False, False),
        daemon=True,
    )
    append(rig.input, numbered(0, 20_000) + b"\xff\n")
    stores = [network(standby, protocol="scribe"), network(port, protocol="scribe")]
    agent = rig.agent(tail(category="web"), {"type": "failover", "stores": stores}).start()
    agent.wait_for_log(f"{port}: cannot connect")
    threading.Thread(target=server.serve, daemon=True).start()
    wait_for(lambda: len(received) > 20_000, what=agent.log)
    assert received == [(b"web", line) for line in rig.input.read_bytes().splitlines()]
