"""A Debian with a real systemd, and no network but its own loopback."""

import fcntl
import os
import signal
import subprocess
from pathlib import Path

import pytest
from rig import ROOT, wait_for

needs_container = pytest.mark.skipif(
    "DEBIAN_ROOT" not in os.environ, reason="tests/run makes the container when run as root"
)


class Container:
    def __init__(self, rig):
        # Two at once would share their control groups, and remove each other's.
        self.turn = (ROOT / "target/container.lock").open("w")
        fcntl.flock(self.turn, fcntl.LOCK_EX)
        self.root = rig.dir / "root"
        subprocess.run(["cp", "-a", os.environ["DEBIAN_ROOT"], self.root], check=True)
        self.path("/etc/hosts").write_text("127.0.0.1 localhost\n")
        boot = [
            "systemd-nspawn",
            "-q",
            "-D",
            self.root,
            "--boot",
            "--private-network",
            "--register=no",
            "--keep-unit",
            "--console=pipe",
        ]
        self.nspawn = subprocess.Popen(
            [*boot, f"--machine=test-{os.getpid()}"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )
        rig.closers.append(self)
        children = Path(f"/proc/{self.nspawn.pid}/task/{self.nspawn.pid}/children")
        self.init = wait_for(lambda: next((pid for pid in children.read_text().split() if self.is_systemd(pid)), None))
        wait_for(lambda: self.sh("systemctl is-system-running", check=False) in ("running", "degraded"))

    @staticmethod
    def is_systemd(pid):
        try:
            return Path(f"/proc/{pid}/comm").read_text() == "systemd\n"
        except OSError:
            return False

    def sh(self, script, check=True):
        env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}
        enter = ["nsenter", "--target", self.init, "--mount", "--uts", "--ipc", "--net", "--pid", "--root", "--wd"]
        result = subprocess.run([*enter, "sh", "-ec", script], capture_output=True, text=True, env=env, timeout=180)
        assert not check or result.returncode == 0, f"{script}\n{result.stdout}{result.stderr}\n{self.journal()}"
        return (result.stdout + result.stderr).strip()

    def journal(self):
        return self.sh("journalctl -n 60 --no-pager -u 'edge-agent*'", check=False)

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def close(self):
        os.kill(int(self.init), signal.SIGKILL)
        self.nspawn.wait(30)
        self.turn.close()
