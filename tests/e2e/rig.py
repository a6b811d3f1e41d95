"""Runs the real binary, on loopback, in a temporary directory."""

import contextlib
import json
import os
import random
import resource
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("EDGE_AGENT", str(ROOT / "target/release/edge-agent"))
#: Room for a busy disk, and still less than the routine scan that would make up for a missed notification.
BEFORE_A_SCAN = 6


def wait_for(condition, timeout=30, what=None):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up after {timeout} s: {what() if what else ''}"
        time.sleep(0.02)
    return result


def free_port():
    """From below the range that the kernel gives to clients, so that it stays free through restarts."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    while True:
        port = 10_000 + worker * 2000 + random.SystemRandom().randrange(2000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in free_port.given:
                free_port.given.add(port)
                return port


free_port.given = set()


def numbered(start, stop, width=60):
    return "".join(f"line {n:09d} ".ljust(width, "abcdefg"[n % 7]) + "\n" for n in range(start, stop)).encode()


def append(path, data):
    with open(path, "ab") as file:
        file.write(data if isinstance(data, bytes) else data.encode())


def inline(value):
    """A value as TOML."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {inline(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(inline, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value, ensure_ascii=False)


def tail(path="../in.log", **keys):
    return {"type": "taildir", "paths": [path], **keys}


def file(path="out/{seq}.log", **keys):
    return {"type": "file", "path": path, **keys}


def network(port, **keys):
    return {"type": "network", "address": f"127.0.0.1:{getattr(port, 'port', port)}", **keys}


class Node:
    """One agent or collector, in a directory of its own."""

    def __init__(self, rig, name, settings):
        self.rig, self.name, self.dir = rig, name, rig.dir / name
        self.dir.mkdir(exist_ok=True)
        self.config = self.dir / "config.toml"
        self.process, self.port, self.settings = None, None, {"data_dir": "state"}
        self.prefix = []
        self.configure(**settings)

    def configure(self, **settings):
        self.settings.update(settings)
        self.config.write_text("".join(f"{key} = {inline(value)}\n" for key, value in self.settings.items()))
        return self

    def start(self, wait=True, descriptors=None, **options):
        started = self.log().count("is running")
        limit = descriptors and (lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors)))
        with open(self.dir / "log", "ab") as log:
            command = [*self.prefix, BINARY, "--config", self.config]
            self.process = subprocess.Popen(command, stderr=log, preexec_fn=limit, env=self.rig.env, **options)
        self.rig.processes.append(self.process)
        if wait:
            wait_for(lambda: self.log().count("is running") > started or self.process.poll() is not None, 200)
            assert self.process.poll() is None, self.log()
        return self

    def run(self, *words, **options):
        return self.rig.run(*words, "--config", self.config, **options)

    def once(self, *words, **options):
        return self.run("--once", *words, **options)

    def kill(self):
        assert self.process.poll() is None, self.log()
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(5) == 0, self.log()

    def reload(self, **settings):
        self.configure(**settings).run("reload")

    def status(self, *words):
        return json.loads(self.run("status", "--json", *words, check=False).stdout)

    def wait_for_count(self, fate, count, timeout=30):
        wait_for(lambda: self.status()["events"][fate] == count, timeout, self.log)

    def log(self):
        path = self.dir / "log"
        return path.read_text(errors="replace") if path.exists() else ""

    def wait_for_log(self, text, timeout=30):
        wait_for(lambda: text in self.log(), timeout, self.log)

    def files(self, under="out"):
        return sorted(path for path in (self.dir / under).rglob("*") if path.is_file() and not path.is_symlink())

    def stored(self, under="out"):
        with contextlib.suppress(FileNotFoundError):
            return b"".join(path.read_bytes() for path in self.files(under))
        return self.stored(under)

    def events(self, under="out"):
        return [json.loads(line) for line in self.stored(under).split(b"\n")[:-1]]

    def wait_for_lines(self, count, timeout=30, under="out"):
        wait_for(lambda: self.stored(under).count(b"\n") >= count, timeout, self.log)
        return self.stored(under).split(b"\n")[:-1]

    def expect(self, data, timeout=30, under="out"):
        """Waits until as much is stored, and checks that it is just this."""
        wait_for(lambda: len(self.stored(under)) >= len(data), timeout, self.log)
        stored = self.stored(under)
        if stored != data:
            at = len(os.path.commonprefix([stored, data]))
            raise AssertionError(f"from byte {at}: {stored[at : at + 200]} != {data[at : at + 200]}\n{self.log()}")

    def proc(self, field):
        """A number from /proc/PID/status, such as VmRSS in KiB."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field + ":"))


class Rig:
    def __init__(self, directory):
        self.dir, self.processes, self.closers = directory, [], []
        self.input, self.binary = directory / "in.log", BINARY
        home = {"HOME": str(directory / "home"), "XDG_CONFIG_HOME": "", "XDG_DATA_HOME": ""}
        self.env = {**os.environ, **home}
        self.run("cert", "init", "ca")

    def run(self, *words, check=True, timeout=120, **options):
        options = {"cwd": self.dir, "env": self.env, "text": True, "errors": "replace", **options}
        result = subprocess.run([BINARY, *map(str, words)], capture_output=True, timeout=timeout, **options)
        assert not check or result.returncode == 0, f"{result.stdout}\n{result.stderr}"
        return result

    def fails(self, *words, **options):
        result = self.run(*words, check=False, **options)
        assert result.returncode in (1, 2), result
        return result.stderr

    def issue(self, name, *words, ca="ca", out=None):
        self.run("cert", "issue", name, "--ca", ca, "--out", out or f"{name}/tls", *words)

    def agent(self, source=None, store=None, name="agent", **settings):
        listed = {"source": source or tail(), "store": store or file()}
        listed = {key: value if isinstance(value, list) else [value] for key, value in listed.items()}
        self.issue(name)
        return Node(self, name, {**listed, **settings})

    def collector(self, store=None, name="collector", central=None, **settings):
        self.issue(name, "--collector", "--san", "127.0.0.1", "--san", "localhost")
        port, store = free_port(), store or file()
        central = {"listen": f"127.0.0.1:{port}", **(central or {})}
        node = Node(
            self, name, {"central": central, "store": store if isinstance(store, list) else [store], **settings}
        )
        node.port = port
        return node

    def spawn(self, *words, **options):
        self.processes.append(subprocess.Popen(list(map(str, words)), **options))
        return self.processes[-1]

    def writer(self, path=None, rate=30_000):
        self.closers.append(Writer(path or self.input, rate))
        return self.closers[-1]

    def proxy(self, node):
        self.closers.append(Proxy(node.port))
        return self.closers[-1]

    def close(self):
        for closer in reversed(self.closers):
            closer.close()
        for process in self.processes:
            process.send_signal(signal.SIGKILL)
            process.wait()


class Writer:
    """Appends numbered lines at a steady rate, opening the file anew each time, until closed."""

    def __init__(self, path, rate):
        self.count, self.stopping = 0, threading.Event()
        path.touch()
        self.thread = threading.Thread(target=self.write, args=(path, rate))
        self.thread.start()

    def write(self, path, rate):
        began = time.monotonic()
        while not self.stopping.wait(0.005) and time.monotonic() - began < 300:
            due = int((time.monotonic() - began) * rate)
            append(path, numbered(self.count, due))
            self.count = due

    def close(self):
        self.stopping.set()
        self.thread.join()
        return numbered(0, self.count)


class Proxy:
    """Passes bytes on to a port, and can alter them, or swallow those of either direction without closing."""

    def __init__(self, target):
        self.port, self.target, self.sockets = free_port(), target, []
        self.swallow_requests = self.swallow_replies = False
        self.alter = bytes
        self.listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while client := self.listener.accept()[0]:
                try:
                    server = socket.create_connection(("127.0.0.1", self.target))
                except OSError:
                    client.close()
                    continue
                self.sockets += [client, server]
                for ends in [(client, server, "swallow_requests"), (server, client, "swallow_replies")]:
                    threading.Thread(target=self.pump, args=ends, daemon=True).start()

    def pump(self, source, sink, switch):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if not getattr(self, switch):
                    sink.sendall(self.alter(data))
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        for end in self.sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.sockets.append(self.listener)
        self.cut()
        self.listener.close()


def kill_often(rig, agent, times=12, longest=0.45):
    """Returns what was written meanwhile, all of it delivered."""
    writer, chance = rig.writer(rate=40_000), random.Random(6)
    for _ in range(times):
        agent.start(wait=False)
        time.sleep(chance.uniform(0.05, longest))
        agent.kill()
    written = writer.close()
    agent.once()
    return written


needs_servers = pytest.mark.skipif("WITH_SERVERS" not in os.environ, reason="tests/run --all installs the servers")
