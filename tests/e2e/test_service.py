"""The package and the units, under a real systemd."""

import os
import subprocess
import tarfile

from container import Container, needs_container
from rig import ROOT, append, numbered, wait_for

AGENT = """
[[source]]
type = "taildir"
paths = ["/var/log/app.log"]
category = "app"
interceptors = [{ type = "wasm", plugin = "redact" }]

[[source]]
type = "journald"
matches = ["SYSLOG_IDENTIFIER=marker"]
category = "journal"

[[store]]
type = "network"
address = "localhost:4545"
"""
CENTRAL = '[[store]]\ntype = "file"\npath = "/data/logs/{category}.log"\n'


def package(rig, out, revision):
    env = {**os.environ, "EDGE_AGENT": rig.binary, "OUT": str(out), "REVISION": revision}
    return subprocess.run(
        [ROOT / "packaging/build"], env=env, capture_output=True, text=True, check=True
    ).stdout.split()


def test_the_tarball_has_the_manual_and_completions(rig):
    with tarfile.open(package(rig, rig.dir, "1")[0]) as tarball:
        names = {name.split("/", 1)[-1] for name in tarball.getnames()}
    assert {"bin/edge-agent", "share/man/man1/edge-agent.1.gz", "share/zsh/vendor-completions/_edge-agent"} <= names


def test_print_shows_the_steps_and_a_bad_configuration_stops_them(rig):
    agent = rig.agent()
    steps = agent.run("service", "install", "--print", "--user", "shipper").stdout
    assert (
        "User=shipper" in steps
        and f"--config {agent.config}" in steps
        and "systemctl --quiet enable edge-agent.service" in steps
    )
    agent.configure(store=[{"type": "nul"}])
    assert "did you mean `null`" in rig.fails("service", "install", "--print", "--config", agent.config)


@needs_container
def test_install_ship_reload_kill_hang_upgrade_and_remove(rig):
    box = Container(rig)
    first, second = (os.path.basename(package(rig, box.path("/root"), revision)[1]) for revision in "12")
    box.sh(f"dpkg -i /root/{first}")
    box.path("/etc/edge-agent/agent.toml").write_text(AGENT)
    box.path("/etc/edge-agent/central.toml").write_text(CENTRAL)
    box.sh("""
        edge-agent cert init /etc/edge-agent/ca
        edge-agent cert issue localhost --collector --out /etc/edge-agent/tls
        install -m 640 -o root -g adm /dev/null /var/log/app.log
        edge-agent service install --central
        edge-agent service install
        echo hello | systemd-cat -t marker
    """)
    writer = rig.writer(box.path("/var/log/app.log"), rate=2000)

    def main_pid():
        return box.sh("systemctl show -P MainPID edge-agent")

    def comes_back(old, timeout):
        wait_for(
            lambda: main_pid() not in (old, "0") and box.sh("systemctl is-active edge-agent", check=False) == "active",
            timeout,
            box.journal,
        )

    pid = main_pid()
    assert box.sh(f"stat -c %U /proc/{pid}") == "edge-agent"
    assert float(box.sh("systemd-analyze security edge-agent | tail -n 1").split(": ")[1].split()[0]) < 3
    box.sh("edge-agent service install; systemctl reload edge-agent edge-agent-central")
    wait_for(lambda: "connected" in box.sh("edge-agent status --hosts", check=False), 15, box.journal)
    assert main_pid() == pid
    box.sh(f"kill -9 {pid}")
    comes_back(pid, 10)
    pid = main_pid()
    box.sh(f"kill -STOP {pid}")
    comes_back(pid, 60)
    pid = main_pid()
    box.sh(f"dpkg -i /root/{second}")
    comes_back(pid, 10)

    written, stored = writer.close(), box.path("/data/logs/app.log")
    wait_for(lambda: stored.read_bytes() == written, what=box.journal)
    assert box.path("/data/logs/journal.log").read_text() == "hello\n"
    box.sh("systemctl stop edge-agent; edge-agent spool inspect; systemctl start edge-agent")
    append(box.path("/var/log/app.log"), numbered(0, 1))
    wait_for(lambda: stored.read_bytes() == written + numbered(0, 1), what=box.journal)
    box.sh("dpkg --purge edge-agent")
    assert box.sh("systemctl is-active edge-agent edge-agent-central", check=False).split() == ["inactive"] * 2
    assert box.path("/var/lib/edge-agent/agent/spool").is_dir()
