"""Flume's protocol, against Apache Avro's Netty client and server."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from rig import append, file, free_port, network, numbered, tail, wait_for

pytestmark = pytest.mark.skipif("HADOOP_JARS" not in os.environ, reason="tests/run installs Avro")

#: The Java side's layers, and the same in edge-agent's words.
LINKS = {
    "": {},
    "zlib": {"compression": "deflate"},
    "tls": {"tls": True},
    "zlib:tls": {"compression": "deflate", "tls": True},
    "tls:zlib": {"compression": "deflate_outside_tls", "tls": True},
}


def java(rig, verb, ports):
    pem = [f"-{option}={rig.dir}/peer/tls/{name}.pem" for option, name in [("in", "cert"), ("inkey", "key")]]
    subprocess.run(
        ["openssl", "pkcs12", "-export", *pem, "-passout=pass:secret", f"-out={rig.dir}/keys.p12"], check=True
    )
    wanted = ("avro-1", "avro-ipc-1", "netty-3", "jackson-core-asl", "jackson-mapper-asl", "slf4j-api", "paranamer")
    jars = ":".join(str(jar) for jar in Path(os.environ["HADOOP_JARS"]).iterdir() if jar.name.startswith(wanted))
    source = Path(__file__).parent / "legacy/Flume.java"
    return [
        "java",
        "-Dfile.encoding=UTF-8",
        "-cp",
        jars,
        source,
        verb,
        *(f"{port}:{link}" for link, port in ports.items()),
    ]


def test_from_avros_client(rig):
    ports = {link: free_port() for link in LINKS}
    sources = [
        {"type": "avro", "listen": port, "category": str(port), "verify_clients": False, **LINKS[link]}
        for link, port in ports.items()
    ]
    peer = rig.collector(file("out/{category}/a", format="json"), name="peer", source=sources).start()
    said = subprocess.run(java(rig, "send", ports), cwd=rig.dir, capture_output=True, text=True, timeout=200)
    assert said.stdout.split() == ["OK"] * 10, said.stderr + peer.log()
    peer.kill()
    peer.once()
    for port in ports.values():
        events = peer.events(f"out/{port}")
        assert [(it["headers"]["n"], it["body"]) for it in events] == [
            (str(n), f"é{n}" + "x" * (n % 3 * 5000)) for n in range(2000)
        ]
        assert {it["timestamp"] for it in events} == {"2001-09-09T01:46:40.123Z"}


def test_to_avros_server_which_fails_at_first(rig):
    ports, said = {link: free_port() for link in LINKS}, rig.dir / "said"
    rig.issue("peer", "--collector", "--san", "127.0.0.1")
    rig.spawn(*java(rig, "serve", ports), cwd=rig.dir, stdin=subprocess.PIPE, stdout=said.open("w"))
    append(rig.input, numbered(0, 1000))
    stores = [network(port, protocol="avro", **LINKS[link]) for link, port in ports.items()]
    agent = rig.agent(tail(category="web", headers={"zone": "é"}), stores, host="h")
    (agent.dir / "tls/cert.pem").unlink()
    agent.start()
    wait_for(lambda: said.read_text().count("\n") >= 5000, 120, agent.log)
    lines = [line.split("|") for line in said.read_text().splitlines()]
    for port in ports.values():
        assert [body for to, _, body in lines if to == str(port)] == numbered(0, 1000).decode().splitlines()
    assert re.fullmatch(r"\{category=web, file=.*in.log, host=h, timestamp=\d{13}, zone=é\}", lines[0][1])
