"""Starts programs, and reads what they cost."""

import json
import os
import resource
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

BINARY = os.environ.get("EDGE_AGENT", str(Path(__file__).resolve().parents[2] / "target/release/edge-agent"))
Table = dict[str, Any]


def wait_for(condition: Callable[[], object], what: str, timeout: float = 180) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.01)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    return f":{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def inline(value: object) -> str:
    """A value as TOML."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {inline(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(inline, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value)


class Process:
    def __init__(self, command: list[str], log: Path, env: dict[str, str], descriptors: int | None) -> None:
        def limit() -> None:
            if descriptors:
                resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))

        with log.open("ab") as output:
            self.child = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | env, preexec_fn=limit)

    def cpu(self) -> float:
        """Seconds of user and system time, of all threads that it has had."""
        return time.clock_gettime(~self.child.pid << 3 | 2)

    def mebibytes(self, field: str = "VmHWM") -> float:
        lines = Path(f"/proc/{self.child.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    def end(self) -> None:
        self.child.kill()
        self.child.wait()


class Service(Protocol):
    def close(self) -> None: ...


@dataclass
class Run:
    """One program's turn at one job: a directory, and the processes in it."""

    dir: Path
    input: Path
    tls: Path
    port: int = field(default_factory=free_port)
    processes: list[Process] = field(default_factory=list)
    services: list[Service] = field(default_factory=list)
    #: The peers are set to lose and repeat the least, and not to be fast.
    careful: bool = False

    @property
    def output(self) -> Path:
        return self.dir / "out.log"

    def start(self, command: list[str], env: dict[str, str] | None = None, descriptors: int | None = None) -> Process:
        self.processes.append(Process(command, self.dir / "messages", env or {}, descriptors))
        return self.processes[-1]

    def write(self, name: str, text: str) -> str:
        (self.dir / name).write_text(text)
        return str(self.dir / name)

    def edge_agent(self, name: str, settings: Table) -> list[str]:
        tls = {key: self.tls / f"{key}.pem" for key in ("ca", "cert", "key")}
        lines = [f"{key} = {inline(value)}\n" for key, value in ({"data_dir": name, "tls": tls} | settings).items()]
        return [BINARY, "--config", self.write(f"{name}.toml", "".join(lines))]

    def cpu(self) -> float:
        return sum(process.cpu() for process in self.processes)

    def end(self) -> None:
        while self.processes:
            self.processes.pop().end()
        while self.services:
            self.services.pop().close()
