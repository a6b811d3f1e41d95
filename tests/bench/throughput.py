"""Jobs that move one large log, and how they are measured."""

import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import corpus
import programs
from harness import Run, Table, is_listening, size_of, wait_for
from programs import Part, Starter, edge_agent


@dataclass
class Job:
    parts: list[Part]
    #: edge-agent's ways of doing it.
    ours: dict[str, Starter] = field(default_factory=lambda: {"edge-agent": edge_agent()})
    with_peers: bool = True
    expected: Callable[[bytes], bytes] = bytes
    plugins: list[Table] = field(default_factory=list)
    #: Makes this job's input of the access log.
    recode: Callable[[bytes], bytes] | None = None


@dataclass
class Result:
    cpu: float
    wall: float
    mebibytes: float


def measure(run: Run, job: Job, start: Starter, expected: bytes) -> Result:
    if job.plugins:
        programs.compile_plugins(run, job.parts[-1], job.plugins)
    if job.recode:
        (run.dir / "in.log").write_bytes(job.recode(run.input.read_bytes()))
        run.input = run.dir / "in.log"
        os.sync()
    for part in job.parts:
        began = time.monotonic()
        start(run, part)
        if part in ("receive", "tcp"):
            wait_for(lambda: is_listening(run.port), "a listener")
        if part == "tcp":
            began = time.monotonic()
            with socket.create_connection(("127.0.0.1", run.port)) as client, run.input.open("rb") as log:
                client.sendfile(log)
    wait_for(lambda: size_of(run.output) >= len(expected), f"the output; see {run.dir}/messages")
    wall = time.monotonic() - began
    # The last sync, and the freeing of the spool, belong to the job.
    time.sleep(0.5)
    result = Result(run.cpu(), wall, max(process.mebibytes() for process in run.processes))
    stored = run.output.read_bytes()
    if stored != expected and (
        start in job.ours.values() or Counter(stored.splitlines()) != Counter(expected.splitlines())
    ):
        raise AssertionError(f"{run.output} is not what was expected")
    return result


BUILT_IN: list[Table] = [
    {"type": "filter", "drop": '" 200 '},
    {"type": "replace", "pattern": r"^(\d+\.\d+\.\d+)\.\d+", "with": "$1.0"},
]

JOBS = {
    "two-tier": Job(
        ["receive", "send"], {"edge-agent": edge_agent(), "edge-agent, zstd": edge_agent(link={"compression": "zstd"})}
    ),
    "filter": Job(
        ["filter"],
        {"edge-agent, access-log": edge_agent(), "edge-agent, built in": edge_agent(BUILT_IN)},
        expected=corpus.filtered,
        plugins=[programs.ACCESS_LOG],
    ),
    "local": Job(["local"]),
    "tcp": Job(["tcp"]),
    "lines": Job(
        ["local"],
        {
            "plain": edge_agent(),
            "multiline, start": edge_agent(source={"multiline": {"start": r"^\d*[1-3]\."}}),
            "multiline, java": edge_agent(source={"multiline": "java"}),
            "gbk": edge_agent(source={"encoding": "gbk"}),
        },
        with_peers=False,
    ),
    "alike": Job(["receive", "send"], with_peers=False, expected=corpus.alike, recode=corpus.alike),
    "utf-16": Job(
        ["local"],
        {"utf-16": edge_agent(source={"encoding": "utf-16le"})},
        False,
        recode=lambda log: log.decode().encode("utf-16le"),
    ),
}
