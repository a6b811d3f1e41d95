"""What is lost and repeated when processes are killed, and what grows over a long run."""

import json
import os
import random
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import programs
from harness import BINARY, Process, Run, Table, free_port, is_listening, size_of, wait_for


def numbered(start: int, stop: int) -> bytes:
    return b"".join(b"%010d %s\n" % (number, b"x" * (number % 200)) for number in range(start, stop))


def wait_until_quiet(path: Path, seconds: float = 4) -> None:
    size = -1
    while size != (size := size_of(path)):
        time.sleep(seconds)


def kills(run: Run) -> Iterator[str]:
    """50,000 lines in ten seconds, on the two-tier job, with one side killed three times."""
    for name, start in ({"edge-agent": programs.edge_agent()} | programs.peers()).items():
        for victim in ("send", "receive"):
            turn = Run(run.dir / f"{name}-{victim}", run.dir / f"{name}-{victim}.log", run.tls, careful=True)
            turn.dir.mkdir()
            turn.input.touch()
            parts: list[programs.Part] = ["receive", "send"] if victim == "send" else ["send", "receive"]
            try:
                for part in parts:
                    start(turn, part)
                wait_for(lambda port=turn.port: is_listening(port), "a listener")  # type: ignore[misc]
                for step in range(1000):
                    with turn.input.open("ab") as log:
                        log.write(numbered(step * 50, step * 50 + 50))
                    time.sleep(0.01)
                    if step in (250, 500, 750):
                        turn.processes.pop().end()
                        start(turn, parts[-1])
                wait_until_quiet(turn.output, 12 if name != "edge-agent" else 3)
            finally:
                turn.end()
            stored, expected = Counter(turn.output.read_bytes().splitlines()), Counter(numbered(0, 50_000).splitlines())
            lost, repeated = (expected - stored).total(), (stored - expected).total()
            yield f"{name}, the {victim}ing side killed: {lost:,} lost, {repeated:,} repeated or torn".replace(
                "eing", "ing"
            )


def footprint(process: Process) -> tuple[float, int, int]:
    pid = process.child.pid
    return process.mebibytes("VmRSS"), len(os.listdir(f"/proc/{pid}/fd")), len(os.listdir(f"/proc/{pid}/task"))


def soak(run: Run) -> Iterator[str]:
    """Two fleets follow one rotating log. Both reload every few seconds, and one is also killed."""
    minutes, log, commands = float(os.environ.get("SOAK_MINUTES", 30)), run.dir / "app.log", dict[str, list[str]]()
    for fleet in ("steady", "killed"):
        port = free_port()
        store: Table = {"type": "file", "path": f"{fleet}/{{seq}}", "rotate_size": "64MiB"}
        commands[f"{fleet} collector"] = run.edge_agent(f"{fleet}-c", {"central": {"listen": port}, "store": [store]})
        source, store = {"type": "taildir", "paths": [log]}, {"type": "network", "address": f"localhost:{port}"}
        commands[f"{fleet} agent"] = run.edge_agent(f"{fleet}-a", {"source": [source], "store": [store]})
    processes = {name: run.start(command) for name, command in commands.items()}
    samples: dict[str, list[tuple[float, int, int]]] = {name: [] for name in commands if name.startswith("steady")}
    lines, ticks = 0, int(minutes * 600)
    for tick in range(1, ticks + 1):
        with log.open("ab") as file:
            file.write(numbered(lines, lines := lines + 1000))
        time.sleep(0.1 - time.monotonic() % 0.1)
        if tick % 70 == 0:
            log.rename(f"{log}.{tick}")
            Path(f"{log}.{tick - 700}").unlink(missing_ok=True)
        if tick % 50 == 20:
            for name, taken in samples.items():
                taken.append(footprint(processes[name]))
        if tick % 50 == 25:
            for process in processes.values():
                process.child.send_signal(signal.SIGHUP)
        if tick % 100 == 0:
            victim = random.choice(["killed agent", "killed collector"])
            processes[victim].end()
            processes[victim] = run.start(commands[victim])
    time.sleep(10)
    yield f"{minutes:g} minutes, {lines:,} lines, {ticks // 70} rotations, {ticks // 50} reloads, {ticks // 100} kills"
    for fleet in ("steady", "killed"):
        count = 0
        for path in sorted((run.dir / fleet).iterdir()):
            stored = path.read_bytes()
            assert stored == numbered(count, count := count + stored.count(b"\n")), f"{path} is not what was written"
        assert count == lines, f"{fleet} has {count:,} lines"
    yield "both fleets stored each line once, in order"
    for name, command in commands.items():
        status = subprocess.run([BINARY, "status", "--json", *command[1:]], capture_output=True).stdout
        events = json.loads(status)["events"]
        assert events.pop("read") + events.pop("added") == sum(events.values()), f"{name} does not balance: {status!r}"
    for name, taken in samples.items():
        sixth = max(len(taken) // 6, 1)
        early, late = ([max(column) for column in zip(*part, strict=True)] for part in (taken[:sixth], taken[-sixth:]))
        pairs = zip(early, late, ["MiB", "descriptors", "threads"], strict=True)
        yield f"{name}, at most, in the first and last sixth: " + ", ".join(
            f"{a:.0f} and {b:.0f} {c}" for a, b, c in pairs
        )
