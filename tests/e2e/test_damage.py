"""Stored state that is damaged, or that an earlier release wrote."""

import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from rig import Node, append, file, network, numbered, tail

FORMATS = Path(__file__).parent / "formats"
HARMS = {
    "flip": lambda data: data[: (at := len(data.rstrip(b"\0")) // 2)] + bytes([data[at] ^ 16]) + data[at + 1 :],
    "zero": lambda data: bytes(len(data)),
    "cut": lambda data: data[: len(data.rstrip(b"\0")) // 2],
    "delete": lambda _: None,
}


@pytest.mark.parametrize("harm", HARMS)
def test_damage_to_each_state_file(rig, harm):
    """Of four hundred lines, a quarter each is stored, with the collector, with the agent, and unread."""
    collector = rig.collector().start()
    agent = rig.agent(store=network(collector))
    steps = [lambda: collector.reload(store=[file(min_free="1000TiB")]), collector.stop, lambda: None]
    for stage, step in enumerate(steps):
        agent.start()
        for start in range(stage * 100, stage * 100 + 100, 25):
            append(rig.input, numbered(start, start + 25))
            agent.wait_for_count("delivered" if stage < 2 else "queued", start % 100 + 25)
        agent.stop()
        collector.wait_for_lines(100)
        step()
    append(rig.input, numbered(300, 400))
    collector.configure(store=[file()])
    nodes, lines, faults = (agent, collector), Counter(numbered(0, 400).splitlines()), []
    for node in nodes:
        for leftover in ("log", "state/control.sock"):
            (node.dir / leftover).unlink()
        shutil.copytree(node.dir, rig.dir / "kept" / node.name)
    victims = [path for node in nodes for path in node.files("state") if path.stat().st_size]
    assert {".segment", ".ledger", ".position", ".spare"} <= {path.suffix for path in victims}
    for victim in victims:
        for node in nodes:
            shutil.rmtree(node.dir)
            shutil.copytree(rig.dir / "kept" / node.name, node.dir)
        damaged = HARMS[harm](victim.read_bytes())
        victim.unlink() if damaged is None else victim.write_bytes(damaged)
        collector.start()
        said = agent.once().stderr
        collector.wait_for_count("queued", 0)
        collector.stop()
        stored, said = Counter(collector.stored().splitlines()), (said + collector.log()).replace(str(rig.dir), "")
        lost, repeated = (lines - stored).total(), (stored - lines).total()
        # Only a segment holds lines, and one commit has 25 of them.
        may_lose = (25 if harm == "flip" else 100) if victim.suffix == ".segment" else 0
        told = "damage" in said or "lost" in said
        if lost > may_lose or repeated or (lost and not told):
            faults.append(f"{victim.relative_to(rig.dir)}: {lost} lost, {repeated} repeated\n{said}")
    assert not faults, "\n".join(faults)


def fixture_node(rig, **keys):
    """It runs in any directory, and has a backlog in the spool and in a buffer while `keys` stop two stores."""
    source = tail("/proc/self/cwd/in.log", interceptors=[{"type": "set", "when": "orphan", "category": "none"}])
    stores = [file(f"/proc/self/cwd/{name}/{{seq}}", **(keys if name != "a" else {})) for name in "abc"]
    stores[2] = {"type": "buffer", "store": stores[2]}
    stores = [store | {"categories": ["default"]} for store in stores]
    return Node(rig, "node", {"host": "fixture", "source": [source], "store": stores})


@pytest.mark.skipif("NEW_FORMAT" not in os.environ, reason="NEW_FORMAT=N writes the fixture of a new format")
def test_write_a_fixture(rig):
    node = fixture_node(rig, min_free="1000TiB")
    append(node.dir / "in.log", b"orphan\n" + numbered(0, 20))
    # Positions hold a file's real path.
    script = 'mount --bind . /mnt && cd /mnt && exec "$0" --config config.toml --once --deadline 2s'
    result = subprocess.run(["unshare", "--mount", "sh", "-c", script, rig.binary], cwd=node.dir, capture_output=True)
    assert b"dead letters 1" in result.stdout
    shutil.copytree(
        node.dir, FORMATS / os.environ["NEW_FORMAT"], ignore=shutil.ignore_patterns("config.toml", "*.sock", "lock")
    )


@pytest.mark.parametrize("version", sorted(path.name for path in FORMATS.glob("*")))
def test_each_format_opens_whole(rig, version):
    shutil.copytree(FORMATS / version, rig.dir / "node")
    node = fixture_node(rig)
    append(node.dir / "in.log", numbered(20, 30))
    assert "damage" not in node.once(cwd=node.dir).stderr
    assert [node.stored(name) for name in "abc"] == [numbered(0, 30)] * 3
    assert "orphan" in node.run("spool", "dead-letters").stdout
