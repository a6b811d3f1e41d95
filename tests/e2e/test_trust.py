"""Who may send, and what their text may do."""

import contextlib
import random
import socket
import ssl

import pytest
from rig import append, file, network, tail


def connect(rig, collector, name):
    context = ssl.create_default_context(cafile=rig.dir / "ca/ca.pem")
    if name:
        context.load_cert_chain(rig.dir / name / "tls/cert.pem", rig.dir / name / "tls/key.pem")
    return context.wrap_socket(socket.create_connection(("127.0.0.1", collector.port)), server_hostname="localhost")


def test_strangers_and_garbage_store_nothing_and_harm_nobody(rig):
    collector = rig.collector().start()
    append(rig.input, "x\n")
    rig.run("cert", "init", "other-ca")
    stranger, plain = (
        rig.agent(store=network(collector), name="stranger"),
        rig.agent(store=network(collector, tls=False), name="plain"),
    )
    rig.issue("stranger", ca="other-ca")
    (stranger.dir / "tls/ca.pem").write_bytes((rig.dir / "ca/ca.pem").read_bytes())
    assert "issue both from one CA" in stranger.once("--deadline", "6s", check=False).stderr
    assert plain.once("--deadline", "1s", check=False).returncode == 1

    agent, chance = rig.agent(store=network(collector)), random.Random(2)
    mute = [socket.create_connection(("127.0.0.1", collector.port)) for _ in range(50)]
    for turn in range(60):
        with contextlib.suppress(OSError):
            peer = connect(rig, collector, ["agent", None][turn % 2]) if turn % 3 else mute.pop()
            hello = b"\x05\0\0\0\0\0\0\0\x00\x01\x01\x01h" * (turn % 4 == 0)
            peer.sendall(hello + chance.choice([b"", b"\x09\0\0\0\xff\xff\xff\x7f"]) + chance.randbytes(5000))
    agent.once()
    collector.expect(b"x\n")


def test_an_agents_certificate_cannot_serve(rig):
    impostor = rig.collector()
    rig.issue("collector", "--san", "127.0.0.1")
    assert "issue one with `edge-agent cert issue NAME --collector`" in rig.fails("--config", impostor.config)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(impostor.dir / "tls/cert.pem", impostor.dir / "tls/key.pem")
    with socket.create_server(("127.0.0.1", impostor.port)) as listener:
        agent = rig.agent(store=network(impostor)).start()
        with pytest.raises(OSError):
            context.wrap_socket(listener.accept()[0], server_side=True)
    agent.wait_for_log("its certificate is for the other tier")


def test_a_collector_under_another_name_is_refused_with_the_fix(rig):
    collector = rig.collector()
    rig.issue("collector", "--collector")
    collector.start()
    rig.agent(store=network(collector)).start().wait_for_log("--san")


def test_hostile_categories_stay_inside_the_store_and_apart(rig):
    names = ["../../x", "..", ".", "", "/etc/x", "a/b", "a%2Fb", "a\0b", "y" * 300, "y" * 301, "%empty"]
    collector = rig.collector(file("out/{category}/{category}.log")).start()
    for number in range(len(names)):
        append(rig.dir / f"{number}.in", f"{number}\n")
    sources = [tail(f"../{number}.in", category=name) for number, name in enumerate(names)]
    rig.agent(sources, network(collector)).once()
    collector.wait_for_lines(len(names))
    assert sorted(int(path.read_text()) for path in collector.files()) == list(range(len(names)))
    assert {path.parent.parent for path in collector.files()} == {collector.dir / "out"}
