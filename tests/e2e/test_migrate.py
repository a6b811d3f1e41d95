"""Translated configurations, run end to end."""

import json
import socket
import struct
import time
import tomllib
from pathlib import Path

from rig import Node, append, file, free_port, wait_for

FIXTURES = Path(__file__).parent / "legacy"


def migrated(rig, system, changes):
    text = (FIXTURES / f"{system}.conf").read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, str(new))
    (rig.dir / "old.conf").write_text(text)
    rig.env["TZ"] = "UTC"
    node, result = Node(rig, system, {}), rig.run("migrate", "--from", system, "old.conf")
    node.config.write_text('data_dir = "state"\n' + result.stdout.replace("0.0.0.0", "127.0.0.1"))
    node.run("validate")
    return node, result.stderr


def tree(node):
    return {str(path.relative_to(node.dir / "out")): path.read_bytes() for path in node.files()}


def test_scribe(rig):
    port = free_port()
    node, remarks = migrated(rig, "scribe", {"1463": port})
    assert "old.conf:3: not needed: max_queue_size" in remarks
    node.start()
    entries = [("web", "w" * 60), ("web", "x" * 60), ("orders", "abc\x01o"), ("payments", "p"), ("debug.a", "d")]
    fields = (
        b"\x0b\0\1%s\x0b\0\2%s\0" % tuple(struct.pack(">i", len(s)) + s.encode() for s in pair) for pair in entries
    )
    call = b"\0\0\0\3Log\1\0\0\0\0\x0f\0\1\x0c\0\0\0\5" + b"".join(fields) + b"\0"
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(struct.pack(">i", len(call)) + call)
        assert client.recv(100).endswith(b"\x08\0\0\0\0\0\0\0")
    node.wait_for_count("queued", 0)
    node.stop()
    assert tree(node) == {
        "all/web/web_00000": b"w" * 60 + b"\n",
        "all/web/web_00001": b"x" * 60 + b"\n",
        f"orders/b004/orders-{time.strftime('%F', time.gmtime())}_00000": b"o\n",
        "first/payments/payments_00000": b"p",
        "second/payments/payments_00000": b"\1\0\0\0p",
    }
    assert (node.dir / "out/all/web/web_current").readlink() == Path("web_00001")


def test_flume_from_its_positions(rig):
    port, log = free_port(), rig.dir / "flume/logs/app-1.log"
    central = rig.agent({"type": "avro", "listen": port}, file(format="json"), name="central").start()
    node, _ = migrated(rig, "flume", {"4141": free_port(), "4142": port, "file:///out": f"file://{rig.dir}/flume/out"})
    log.parent.mkdir()
    append(log, "INFO Flume has sent this\n")
    position = {"inode": log.stat().st_ino, "pos": log.stat().st_size, "file": str(log)}
    (node.dir / "positions.json").write_text(json.dumps([position]))
    append(log, "DEBUG a\nINFO b\nERROR card 4111111111111234\nINFO d\n")
    node.once()
    year = time.gmtime().tm_year
    assert tree(node) == {
        f"shop/{year}/events.000000": b"INFO b\nERROR card x1234x\n",
        f"shop/{year}/events.000001": b"INFO d\n",
    }
    central.wait_for_lines(1)
    assert [(it["body"], it["headers"]["level"]) for it in central.events()] == [("ERROR card x1234x", "ERROR")]


def test_kids(rig):
    port, next_port = free_port(), free_port()
    central = rig.agent({"type": "redis", "listen": next_port}, name="central").start()
    node, _ = migrated(rig, "kids", {"3388": port, "3389": next_port})
    node.start()
    with socket.create_connection(("127.0.0.1", port)) as client:
        before = time.strftime("web/%F/%H-00-00.log", time.gmtime())
        client.sendall(b"LOG noise.a no\r\nLOG web yes\r\n")
        central.expect(b"yes\n")
    wait_for(node.stored)
    assert tree(node) in [{name: b"yes\n"} for name in (before, time.strftime("web/%F/%H-00-00.log", time.gmtime()))]


def test_what_is_unsupported_fails_and_still_validates(rig):
    text = (FIXTURES / "flume.conf").read_text().replace("local.type = hdfs", "local.type = hbase")
    (rig.dir / "old.conf").write_text(text + "b.sources = r\n")
    assert "choose one with --agent" in rig.fails("migrate", "--from", "flume", "old.conf")
    result = rig.run("migrate", "--from", "flume", "old.conf", "--agent", "a", check=False)
    assert result.returncode == 1 and "unsupported: a.sinks.local.type" in result.stderr
    (rig.dir / "new.toml").write_text(result.stdout)
    assert "unmigrated/" in result.stdout and rig.run("validate", "--config", "new.toml")


def flume(rig, keys):
    wiring = "channels=c sinks=k sinks.k.channel=c sources.r.channels=c sources.r.type=exec sources.r.command=hostname"
    (rig.dir / "old.conf").write_text("".join(f"a.{key}\n" for key in wiring.split() + keys))
    result = rig.run("migrate", "--from", "flume", "old.conf", check=False)
    return tomllib.loads(result.stdout), result


def test_secrets_stay_out_of_remarks_and_paths(rig):
    keys = ["sources=r", "sinks.k.type=hdfs", "sinks.k.hdfs.path=s3n://KEY:hunter2@bucket/logs"]
    config, result = flume(rig, keys + ["sinks.k.password=hunter2", "sinks.k.password=hunter2"])
    assert config["store"][0]["path"].startswith("s3://bucket/logs/") and "hunter2" not in result.stdout + result.stderr


def test_a_selector_that_drops_gives_every_source_a_category(rig):
    keys = ["sources=r s", "sinks.k.type=logger", "sources.s.type=netcat", "sources.s.port=1", "sources.s.channels=c"]
    keys += [f"sources.s.selector.{key}" for key in ("type=multiplexing", "mapping.INFO=c", "mapping.info=")]
    keys += ["sources.r.interceptors=i", "sources.r.interceptors.i.type=static", "sources.r.interceptors.i.key=host"]
    config, result = flume(rig, keys)
    assert config["source"][0]["category"] == "c"
    assert config["source"][0]["interceptors"] == [{"type": "set", "headers": {"host": "value"}}]
    assert result.returncode == 1 and "letter case alone" in result.stderr
