"""The two-tier job on machines that fail."""

import glob
import os
import random
import resource
import shutil
import signal
import time

import pytest
from machine import Disk, Link, needs_root, sh
from rig import append, file, network, numbered, wait_for


def tiers(rig, on_disk=None):
    """`on_disk` names what lives under `disk`."""
    place = {name: f"../disk/{name}" for name in (on_disk or "").split()}
    store = file(place.get("out", "out") + "/{seq}.log", rotate_size="256KiB")
    collector = rig.collector(store, data_dir=place.get("collector", "state"))
    agent = rig.agent(store=network(collector), data_dir=place.get("agent", "state"))
    return agent.start(), collector.start(), place.get("out", "out")


@needs_root
@pytest.mark.parametrize("kind", ["ext4", "xfs"])
@pytest.mark.parametrize("on_disk", ["agent", "collector out"])
def test_power_cuts(rig, kind, on_disk):
    disk = Disk(rig, kind)
    agent, collector, out = tiers(rig, on_disk)
    victim, writer = agent if on_disk == "agent" else collector, rig.writer(rate=5000)
    chance, forgotten = random.Random(10), 0
    for _ in range(int(os.environ.get("CUTS", 8))):
        time.sleep(chance.uniform(0, 0.5))
        victim.process.send_signal(signal.SIGSTOP)
        (disk.path / "canary").write_text(canary := str(chance.random()))
        disk.fail()
        victim.process.kill()
        victim.process.wait()
        disk.remount()
        forgotten += not (disk.path / "canary").exists() or (disk.path / "canary").read_text() != canary
        (disk.path / "canary").unlink(missing_ok=True)
        victim.start(wait=chance.random() < 0.8)
    collector.expect(writer.close(), 60, out)
    assert forgotten, "these cuts lose nothing, so they show nothing"


@needs_root
@pytest.mark.parametrize("on_disk", ["agent", "collector", "out"])
@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_disk_that_takes_nothing_holds_events_back_until_it_does(rig, on_disk, fault):
    def chattr(change):
        return f"find {disk.path}/{on_disk} -type f,d -exec chattr {change} {{}} +"

    disk = Disk(rig, mebibytes=64)
    agent, collector, out = tiers(rig, on_disk)
    victim, writer = agent if on_disk == "agent" else collector, rig.writer(rate=5000)
    collector.wait_for_lines(1000, under=out)
    if fault == "full":
        disk.fill()
    else:
        # A file system with open files cannot be remounted read-only; this stops their writes too.
        wait_for(lambda: os.system(chattr("+i")) == 0)
    wait_for(lambda: not victim.status()["healthy"], what=victim.log)
    written = writer.close()
    if fault == "full":
        (disk.path / "filler").unlink()
    else:
        os.system(chattr("-i"))
    collector.expect(written, under=out)
    wait_for(lambda: victim.status()["healthy"], what=victim.log)


@needs_root
def test_a_store_on_a_disk_that_is_mounted_read_only(rig):
    disk = Disk(rig, mebibytes=64)
    _, collector, out = tiers(rig, "out")
    append(rig.input, numbered(0, 100))
    collector.wait_for_count("delivered", 100)
    sh("mount", "-o", "remount,ro", disk.path)
    append(rig.input, numbered(100, 20_000))
    wait_for(lambda: "Read-only file system" in str(collector.status()["problems"]), what=collector.log)
    sh("mount", "-o", "remount,rw", disk.path)
    collector.expect(numbered(0, 20_000), under=out)


@pytest.mark.parametrize("tier", [0, 1])
def test_exhausted_descriptors(rig, tier):
    *nodes, _ = tiers(rig)
    pid, writer = nodes[tier].process.pid, rig.writer(rate=5000)
    nodes[1].wait_for_lines(1000)
    usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, usual[1]))
    rig.input.rename(rig.dir / "in.log.1")
    nodes[1 - tier].kill()
    nodes[1 - tier].start()
    nodes[tier].wait_for_log("Too many open files")
    time.sleep(1)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)
    nodes[1].expect(writer.close())


def test_clock_jumps(rig):
    library = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1") or pytest.skip("libfaketime is not installed")
    (offset := rig.dir / "offset").write_text("+0")
    rig.env |= {"LD_PRELOAD": library[0], "FAKETIME_TIMESTAMP_FILE": str(offset), "FAKETIME_NO_CACHE": "1"}
    rig.env |= {"FAKETIME_DONT_FAKE_MONOTONIC": "1", "NO_FAKE_STAT": "1"}
    collector = rig.collector(file("out/{seq}_%F.log", rotate_every="1h")).start()
    agent, writer = rig.agent(store=network(collector)).start(), rig.writer(rate=5000)
    for jump in ("+400d", "+2h", "-3000d", "+45d", "+0"):
        (rig.dir / "next").write_text(jump)
        (rig.dir / "next").rename(offset)
        collector.wait_for_lines(writer.count + 2000)
        if jump == "+45d":
            agent.kill()
            agent.start()
    written = writer.close()
    wait_for(lambda: len(collector.stored()) >= len(written))
    assert sorted(collector.stored().splitlines()) == written.splitlines()
    assert len({path.name[7:] for path in collector.files()}) >= 4


@needs_root
def test_loss_black_holes_and_partitions(rig):
    link, collector = Link(rig), rig.collector(central={"listen": "192.0.2.2:4545"})
    shutil.rmtree(collector.dir / "tls")
    rig.issue("collector", "--collector", "--san", "192.0.2.2")
    agent = rig.agent(store={"type": "network", "address": "192.0.2.2:4545", "timeout": "2s"})
    for node, name in zip((agent, collector), link.names, strict=True):
        node.prefix = ["ip", "netns", "exec", name]
        node.start()
    writer = rig.writer(rate=5000)
    for loss in ([0.1, 0.1], [0, 1], [1, 0], [1, 1]):
        collector.wait_for_lines(writer.count + 1000)
        link.loss, link.dropped = loss, 0
        time.sleep(2)
        wait_for(lambda loss=loss: link.dropped and (1 not in loss or not agent.status()["delivering"]))
        link.loss = [0, 0]
    collector.expect(writer.close())


def test_a_cloned_data_directory_hides_nothing_of_its_twin(rig):
    collector = rig.collector()
    append(rig.input, numbered(0, 100))
    agent, twin = rig.agent(store=network(collector)), rig.agent(store=network(collector), name="twin")
    agent.start()
    agent.wait_for_count("queued", 100)
    agent.stop()
    for part in ("state", "tls"):
        sh("cp", "-aT", agent.dir / part, twin.dir / part)
    collector.start()
    for node, start in [(agent, 100), (twin, 200), (agent, 300), (twin, 400)]:
        append(rig.dir / f"{node.name}.log", numbered(start, start + 100))
        node.configure(source=[{"type": "taildir", "paths": [f"../{node.name}.log"]}]).once()
    collector.expect(numbered(0, 500))
