"""Every source, interceptor, store, format and protocol, on each shape of line and at a trickle."""

import json
import os
import random
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import corpus
from harness import BINARY, Process, Run, Table, free_port, is_listening, size_of, wait_for
from servers import Kafka

SIZE = 64_000_000
FILE: Table = {"type": "file", "path": "out/{seq}"}


@dataclass
class Case:
    """One agent; with `through`, a second one that it sends to by that protocol."""

    source: Table = field(default_factory=dict)
    chain: list[Table] = field(default_factory=list)
    store: Table = field(default_factory=lambda: FILE)
    through: str | None = None
    link: Table = field(default_factory=dict)
    #: Makes its input of the log, and returns that with the share of the lines that it holds.
    convert: Callable[[Path], tuple[Path, float]] = lambda log: (log, 1)
    #: It has a row only for these.
    shapes: Collection[str] = tuple(corpus.SHAPES)
    trickles: bool = True


def wrapped(name: str, wrap: Callable[[str], str]) -> Case:
    def convert(log: Path) -> tuple[Path, float]:
        (path := log.parents[1] / "converted").write_text("".join(map(wrap, log.open())))
        return path, 1

    return Case({"format": name}, convert=convert, trickles=False)


def as_journal(log: Path) -> tuple[Path, float]:
    """Of some lines only, since a journal is slow to write."""
    lines, directory = log.read_bytes().splitlines(), log.parents[1] / "journal"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    entry = b"__REALTIME_TIMESTAMP=%d\n__MONOTONIC_TIMESTAMP=%d\n_BOOT_ID=%032d\nMESSAGE=%s\n\n"
    export = b"".join(entry % (10**15 + at, at + 1, 1, line) for at, line in enumerate(lines[:100_000]))
    writer = ["/lib/systemd/systemd-journal-remote", "--output", str(directory / "all.journal"), "-"]
    subprocess.run(writer, input=export, check=True, capture_output=True)
    return directory, min(1, 100_000 / len(lines))


def wasm(plugin: str, **config: object) -> Case:
    return Case(chain=[{"type": "wasm", "plugin": plugin, "config": config}])


LABEL: Table = {"type": "extract", "pattern": r"(?<digit>\d)"}
STAMP = "2026-01-02T03:04:05.678Z"
BY_FIELD: Table = {"type": "bucket", "buckets": 8, "by": {"plugin": "json-bucket", "config": {"field": "client"}}}
CASES = {
    "plain": Case(),
    "multiline": Case({"multiline": "java"}),
    "encoding": Case({"encoding": "gbk"}),
    "cri": wrapped("cri", lambda line: f"{STAMP} stdout F {line}"),
    "docker": wrapped("docker", lambda line: json.dumps({"log": line, "stream": "stdout", "time": STAMP}) + "\n"),
    "spooldir": Case({"type": "spooldir", "when_done": "keep"}, trickles=False),
    "stdin": Case({"type": "stdin"}),
    "journald": Case({"type": "journald"}, convert=as_journal, trickles=False),
    "exec": Case({"type": "exec"}),
    "netcat": Case({"type": "netcat"}),
    "syslog": Case({"type": "syslog"}),
    "filter": Case(chain=[{"type": "filter", "drop": "healthz|favicon"}]),
    "replace": Case(chain=[{"type": "replace", "pattern": r"^(\d+\.\d+\.\d+)\.\d+", "with": "$1.0"}]),
    "extract": Case(chain=[LABEL]),
    "set": Case(chain=[{"type": "set", "headers": {"zone": "eu"}}]),
    "remove": Case(chain=[{"type": "remove", "headers": ["file"]}]),
    "timestamp": Case(chain=[{"type": "timestamp", "pattern": r"\[(.*?)\]", "format": "%d/%b/%Y:%H:%M:%S %z"}]),
    "uuid": Case(chain=[{"type": "uuid"}]),
    "wasm access-log": wasm("access-log", mask_ip=True),
    "wasm redact": wasm("redact"),
    "wasm sample": wasm("sample", one_in=2),
    "wasm json": replace(wasm("json", remove=["user"]), shapes=["JSON"], trickles=False),
    "wasm json-bucket": Case(
        store=BY_FIELD | {"store": FILE | {"path": "out/{bucket}"}}, shapes=["JSON"], trickles=False
    ),
    "path by header": Case(chain=[LABEL], store={"type": "file", "path": "out/{header.digit}"}),
    **{f"format {name}": Case(store=FILE | {"format": name}) for name in ("json", "thrift", "sequence")},
    **{name: Case(store=FILE | {"compression": name}) for name in ("gzip", "zstd")},
    "bucket": Case(store={"type": "bucket", "buckets": 8, "delimiter": " ", "store": FILE | {"path": "out/{bucket}"}}),
    **{name: Case(store={"type": name}) for name in ("stdout", "logger", "null")},
    "buffer": Case(store={"type": "buffer", "store": FILE}),
    **{name: Case(store={"type": name, "stores": [FILE]}) for name in ("failover", "round_robin", "multi")},
    **{name: Case(through=name) for name in ("native", "scribe", "redis", "otlp", "kafka")},
    "avro": Case(through="avro", link={"batch_size": 5000}),
    "avro in hundreds": Case(through="avro"),
}


class Trial:
    def __init__(self, run: Run, name: str, case: Case, log: Path, follow: bool = False) -> None:
        self.dir, self.port, self.commands = run.dir / name, free_port(), list[list[str]]()
        self.dir.mkdir()
        own, kind = Run(self.dir, log, run.tls), case.source.get("type", "taildir")
        self.is_socket = kind in ("netcat", "syslog")
        reader = ["tail", "-f", "-n+1", log] if follow else ["cat", log]
        keys: dict[str, Table] = {
            "taildir": {"paths": [log]},
            "spooldir": {"dir": log.parent},
            "exec": {"command": reader},
            "stdin": {},
            "journald": {"dir": log},
        }
        source = (
            {"type": kind, "interceptors": case.chain} | keys.get(kind, {"listen": f"tcp:{self.port}"}) | case.source
        )
        store = case.store
        if case.through == "kafka":
            run.services.append(cluster := Kafka())
            # The mock keeps only 5 MB of each.
            cluster.mock("topic_create", b"t", 64, 1)
            kafka = {"type": "kafka", "brokers": cluster.brokers}
            self.commands.append(own.edge_agent("receiver", {"source": [kafka | {"topics": "t"}], "store": [store]}))
            store = kafka | {"topic": "t"}
        elif case.through:
            listener: Table = {"source": [{"type": case.through, "listen": self.port}]}
            listener = {"central": {"listen": self.port}} if case.through == "native" else listener
            self.commands.append(own.edge_agent("receiver", listener | {"store": [store]}))
            store = {"type": "network", "protocol": case.through, "address": f"localhost:{self.port}"} | case.link
            store = {"type": "otlp", "url": f"http://127.0.0.1:{self.port}"} if case.through == "otlp" else store
        self.commands.append(own.edge_agent("agent", {"source": [source], "store": [store]}))
        self.processes: list[Process] = []
        for command in self.commands:
            os.makedirs(self.dir / "agent", exist_ok=True)
            if "plugin" in str(case):
                subprocess.run([BINARY, "validate", *command[1:]], check=True, capture_output=True)
            piped = ["bash", "-c", 'exec "$@" < <(exec tail -f -n+1 "$0")', str(log)] if kind == "stdin" else []
            self.processes.append(run.start(piped + command))
            if case.through not in (None, "kafka") or self.is_socket:
                wait_for(lambda: is_listening(self.port), "a listener")

    def events(self, tier: int) -> dict[str, int]:
        answer = subprocess.run([BINARY, "status", "--json", *self.commands[tier][1:]], capture_output=True).stdout
        return dict(json.loads(answer)["events"]) if answer else {}

    def wait(self, least: int) -> int:
        """Returns how many events it read."""

        def is_done() -> bool:
            time.sleep(0.05)
            events = self.events(0)
            assert not events.get("dead") and not events.get("lost"), f"see {self.dir}"
            return events.get("delivered", 0) + events.get("filtered", 0) >= least

        wait_for(is_done, f"the events of {self.dir}")
        return self.events(0)["read"]


def flood(run: Run, name: str, case: Case, log: Path, lines: int) -> list[float]:
    log, share = case.convert(log)
    trial = Trial(run, name, case, log)
    if trial.is_socket:
        with socket.create_connection(("127.0.0.1", trial.port)) as client, log.open("rb") as file:
            client.sendfile(file)
    if "multiline" in case.source:
        wait_for(lambda: size_of(trial.dir / "out/000000") > size_of(log) - 20_000, "the records")
    else:
        trial.wait(round(lines * share))
    costs = [process.cpu() / share for process in reversed(trial.processes)]
    run.end()
    shutil.rmtree(trial.dir)
    return costs


def trickle(run: Run, lines: list[bytes]) -> dict[str, list[float]]:
    """Each case's share of a core at 100 lines a second, with all of them running at once."""
    (log := run.dir / "trickle/in.log").parent.mkdir()
    log.touch()
    trials = {name: Trial(run, name, case, log, True) for name, case in CASES.items() if case.trickles}
    sockets = [socket.create_connection(("127.0.0.1", it.port)) for it in trials.values() if it.is_socket]
    time.sleep(2)
    before, began = {name: [it.cpu() for it in trial.processes] for name, trial in trials.items()}, time.monotonic()
    with log.open("ab", buffering=0) as file:
        for line in lines[:800]:
            file.write(line)
            for client in sockets:
                client.sendall(line)
            time.sleep(0.01)
    taken = time.monotonic() - began
    return {
        name: [(it.cpu() - cpu) / taken for it, cpu in zip(trial.processes, before[name], strict=True)][::-1]
        for name, trial in trials.items()
    }


def features(run: Run) -> Iterator[str]:
    """CPU per byte against the plain path on the same lines. `CASES=a,b` and `SHAPES=c` choose some."""
    seed, rows = random.randrange(10_000), dict[str, list[str]]()
    chosen = {
        name: case for name, case in CASES.items() if name in os.environ.get("CASES", name).split(",") + ["plain"]
    }
    shapes = [name for name in corpus.SHAPES if name in os.environ.get("SHAPES", name).split(",")]
    for shape in shapes:
        (log := run.dir / f"{shape} lines/in.log").parent.mkdir()
        log.write_bytes(data := corpus.shaped(shape, SIZE, seed))
        os.sync()
        lines = data.count(b"\n")
        plain = sorted(flood(run, "plain", CASES["plain"], log, lines)[0] for _ in range(3))[1]
        for name, case in chosen.items():
            if name == "plain":
                cell = f"{plain / len(data) * 1e9:.1f} ns"
            elif shape not in case.shapes:
                cell = ""
            else:
                costs = flood(run, name, case, log, lines)
                cell = " + ".join(f"{cost / plain:.1f}" for cost in costs)
                if case.through and shape == "200 B":
                    yield f"the {name} source: {lines / costs[1]:,.0f} events a CPU second"
            rows.setdefault(name, []).append(cell)
        log.unlink()
    shares = {} if "CASES" in os.environ else trickle(run, run.input.open("rb").readlines(1_000_000))
    yield f"seed {seed}: | | {' | '.join(shapes)} | trickle |"
    for name, cells in rows.items():
        yield f"| {name} | {' | '.join(cells)} | {' + '.join(f'{share:.1%}' for share in shares.get(name, []))} |"
