"""How long a line takes at a trickle, and what a distant collector or waiting clients get."""

import contextlib
import json
import os
import queue
import selectors
import signal
import socket
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import corpus
import programs
from fleet import number
from harness import Run, Table, free_port, is_listening, size_of, wait_for


def trickle(run: Run) -> Iterator[str]:
    """1,000 lines a second for twenty seconds, on the two-tier job."""
    lines = run.input.open("rb").readlines(10_000_000)[:20_000]
    run.input = run.dir / "in.log"
    for part in ("receive", "send"):
        programs.edge_agent()(run, part)
    run.input.write_bytes(b"first\n")
    wait_for(lambda: size_of(run.output), "the first line")
    before, began, size = [process.cpu() for process in run.processes], time.monotonic(), size_of(run.input)
    waiting, delays = list[tuple[int, float]](), list[float]()
    with run.input.open("ab", buffering=0) as log:
        for line in [*lines, *[b""] * 500]:
            size += log.write(line)
            waiting += [(size, time.monotonic())] if line else []
            time.sleep(0.001 - time.monotonic() % 0.001)
            stored = size_of(run.output)
            while waiting and waiting[0][0] <= stored:
                delays.append((time.monotonic() - waiting.pop(0)[1]) * 1000)
    assert not waiting, "some lines took over half a second"
    collector, agent = (
        (it.cpu() - cpu) / (time.monotonic() - began) for it, cpu in zip(run.processes, before, strict=True)
    )
    delays.sort()
    yield (
        f"write to stored: median {delays[len(delays) // 2]:.0f} ms, p99 {delays[len(delays) * 99 // 100]:.0f} ms; "
        f"{agent:.2%} of a core at the sender, {collector:.1%} at the collector"
    )


def delay(source: socket.socket, sink: socket.socket, seconds: float) -> list[int]:
    """Returns the sizes of what passes, as they come."""
    under_way, sizes = queue.Queue[tuple[float, bytes]](), list[int]()

    def take() -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                under_way.put((time.monotonic() + seconds, data))

    def give() -> None:
        with contextlib.suppress(OSError):
            while True:
                due, data = under_way.get()
                time.sleep(max(due - time.monotonic(), 0))
                sink.sendall(data)
                sizes.append(len(data))

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for work in (take, give):
        threading.Thread(target=work, daemon=True).start()
    return sizes


def distance(run: Run) -> Iterator[str]:
    for round_trip in (0, 0.05):
        far, turn = free_port(), Run(run.dir / str(round_trip), run.input, run.tls)
        turn.dir.mkdir()
        turn.processes, turn.port = run.processes, far
        programs.edge_agent()(turn, "receive")
        wait_for(lambda far=far: is_listening(far), "the collector")  # type: ignore[misc]
        with socket.create_server(("127.0.0.1", 0)) as listener:
            turn.port = listener.getsockname()[1]
            programs.edge_agent()(turn, "send")
            agent, collector = listener.accept()[0], socket.create_connection(("127.0.0.1", far))
        began, sizes = time.monotonic(), delay(agent, collector, round_trip / 2)
        delay(collector, agent, round_trip / 2)
        wait_for(lambda turn=turn: size_of(turn.output) == size_of(run.input), "the output")  # type: ignore[misc]
        taken = time.monotonic() - began
        run.end()
        yield (
            f"a round trip of {round_trip * 1000:.0f} ms: "
            f"{size_of(run.input) / taken / 1e6:.0f} MB of lines a second, {sum(sizes) * 8 / taken / 1e6:.0f} Mbit/s"
        )


def cores(run: Run) -> Iterator[str]:
    """Four agents flood a collector that runs a plugin. Its threads' CPU shows what runs side by side."""
    # With all lines stored, the disk would set the pace.
    chain: list[Table] = [{"type": "wasm", "plugin": "redact"}, programs.ACCESS_LOG]
    expected = corpus.filtered(run.input.read_bytes())
    programs.compile_plugins(run, "central", chain)
    central = {"listen": run.port, "interceptors": chain}
    collector = run.start(
        run.edge_agent("central", {"central": central, "store": [{"type": "file", "path": "out/{host}"}]})
    )
    source, link = {"type": "taildir", "paths": [run.input]}, {"type": "network", "address": f"localhost:{run.port}"}
    wait_for(lambda: is_listening(run.port), "the collector")
    collector.child.send_signal(signal.SIGSTOP)
    for name in "abcd":
        run.start(run.edge_agent(name, {"host": name, "source": [source], "store": [link]}))
    # The agents fill their spools first, so that the cores are the collector's.
    time.sleep(6)
    before, began = collector.cpu(), time.monotonic()
    collector.child.send_signal(signal.SIGCONT)
    wait_for(lambda: sum(size_of(run.dir / "out" / name) for name in "abcd") >= 4 * len(expected), "the output")
    used, threads = (collector.cpu() - before) / (time.monotonic() - began), dict[str, int]()
    for task in Path(f"/proc/{collector.child.pid}/task").iterdir():
        name = (task / "comm").read_text().strip()
        threads[name] = threads.get(name, 0) + int((task / "schedstat").read_text().split()[0])
    assert all((run.dir / "out" / name).read_bytes() == expected for name in "abcd"), "order is lost"
    shares = ", ".join(f"{name} {spent / 1e9:.1f} s" for name, spent in threads.items() if spent > 1e8)
    yield f"a collector with a plugin uses {used:.2f} of {os.cpu_count()} cores, in order for each agent: {shares}"


def requests(line: bytes) -> dict[str, tuple[bytes, bytes]]:
    """For each protocol, a connection's first request with one event, and its later ones."""

    def with_length(data: bytes) -> bytes:
        return struct.pack(">i", len(data)) + data

    log = with_length(b"Log") + b"\1\0\0\0\0\x0f\0\1\x0c\0\0\0\1\x0b\0\1" + with_length(b"c") + b"\x0b\0\2"
    append = b"\0\x0cappend\0" + number(2 * len(line)) + line
    logs = json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": [{"body": {"stringValue": line.decode()}}]}]}]})
    post = f"POST /v1/logs HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {len(logs)}\r\n\r\n{logs}"
    same = {
        "scribe": with_length(log + with_length(line) + b"\0\0"),
        "redis": b"*3\r\n$3\r\nLOG\r\n$1\r\nc\r\n$%d\r\n%s\r\n" % (len(line), line),
        "otlp": post.encode(),
    }
    first, later = (b"\0\0\0\0\0\0\0\1" + with_length(call) for call in (bytes(34) + append, append))
    return {name: (request, request) for name, request in same.items()} | {"avro": (first, later)}


def waiting(run: Run) -> Iterator[str]:
    """100 clients that each send one event and wait for its reply."""
    for name, (first, later) in requests(run.input.open("rb").readline().strip()).items():
        port, out, replies = free_port(), run.dir / f"{name}.out", 0
        agent = run.start(
            run.edge_agent(name, {"source": [{"type": name, "listen": port}], "store": [{"type": "file", "path": out}]})
        )
        wait_for(lambda port=port: is_listening(port), "a listener")  # type: ignore[misc]
        clients, before, began = selectors.DefaultSelector(), agent.cpu(), time.monotonic()
        for client in [socket.create_connection(("127.0.0.1", port)) for _ in range(100)]:
            clients.register(client, selectors.EVENT_READ, client)
            client.sendall(first)
        while time.monotonic() - began < 4:
            for key, _ in clients.select(1):
                replies += bool(key.data.recv(4096))
                key.data.sendall(later)
        cpu = agent.cpu() - before
        time.sleep(0.5)
        assert out.read_bytes().count(b"\n") >= replies, "fewer events are stored than were acknowledged"
        yield f"{name}: {replies / 4:,.0f} events a second, {replies / cpu:,.0f} a CPU second"
        run.end()
