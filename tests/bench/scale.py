"""Measurements that are not one log against the peers: many files, categories, agents and events."""

import json
import os
import re
import resource
import shutil
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import fleet
from harness import BINARY, Process, Run, Table, free_port, is_listening, size_of, wait_for
from programs import ACCESS_LOG, compile_plugins


def tailing(run: Run, name: str, source: Table | None = None, **settings: object) -> list[str]:
    """Follows the directory NAME.in into the file NAME.out."""
    (run.dir / f"{name}.in").mkdir(exist_ok=True)
    sources = [{"type": "taildir", "paths": [f"{name}.in/*.log"]} | (source or {})]
    return run.edge_agent(name, {"source": sources, "store": [{"type": "file", "path": f"{name}.out"}]} | settings)


def make_idle_files(run: Run, name: str, count: int) -> int:
    """Returns their size together."""
    (run.dir / f"{name}.in").mkdir(exist_ok=True)
    return sum((run.dir / f"{name}.in/{number}.log").write_text(f"file {number}\n") for number in range(count))


def wait_for_size(path: Path, size: int) -> None:
    deadline = time.monotonic() + 180
    while size_of(path) < size:
        assert time.monotonic() < deadline, f"{path} stays at {size_of(path)} of {size} bytes"
        time.sleep(0.001)


def flood(run: Run, name: str, agent: Process, as_new_file: bool = False) -> float:
    """The CPU seconds that the large log costs a running agent, appended to a known file or moved in."""
    before, size = agent.cpu(), size_of(run.dir / f"{name}.out") + size_of(run.input)
    if as_new_file:
        shutil.copy(run.input, run.dir / "staged")
        os.sync()
        os.rename(run.dir / "staged", run.dir / f"{name}.in/busy-{size}.log")
    else:
        with run.input.open("rb") as log, (run.dir / f"{name}.in/0.log").open("ab") as busy:
            shutil.copyfileobj(log, busy, 1 << 20)
    wait_for_size(run.dir / f"{name}.out", size)
    time.sleep(0.3)
    return agent.cpu() - before


def neighbours(run: Run) -> Iterator[str]:
    agents = {}
    for name, count in [("alone", 1), ("crowded", 10_000)]:
        size = make_idle_files(run, name, count)
        agents[name] = run.start(tailing(run, name), descriptors=1024)
        wait_for_size(run.dir / f"{name}.out", size)
    for kind in ["known", "new"]:
        turns = [[flood(run, name, agent, kind == "new") for name, agent in agents.items()] for _ in range(7)]
        alone, crowded = map(statistics.median, zip(*turns, strict=True))
        yield (
            f"a busy {kind} file beside 10,000 idle ones, 1,024 descriptors: "
            f"{alone / crowded:.0%} of its speed alone ({crowded:.2f} and {alone:.2f} CPU s)"
        )


def time_to_first_line(run: Run, name: str, command: list[str]) -> float:
    size = size_of(run.dir / f"{name}.out") + 4
    with (run.dir / f"{name}.in/0.log").open("a") as log:
        log.write("new\n")
    began = time.monotonic()
    run.start(command)
    wait_for_size(run.dir / f"{name}.out", size)
    taken = time.monotonic() - began
    run.end()
    return taken * 1000


def start_up(run: Run) -> Iterator[str]:
    cases: list[tuple[str, int, list[Table]]] = [
        ("one file", 1, []),
        ("one file and a cached plugin", 1, [ACCESS_LOG]),
        ("50,000 known files", 50_000, []),
    ]
    for index, (title, count, interceptors) in enumerate(cases):
        make_idle_files(run, f"case{index}", count)
        command = tailing(run, f"case{index}", {"interceptors": interceptors})
        subprocess.run([*command, "--once"], check=True, capture_output=True)
        times = [time_to_first_line(run, f"case{index}", command) for _ in range(5)]
        yield f"start to first line stored, {title}: {statistics.median(times):.0f} ms"


def idle(run: Run) -> Iterator[str]:
    size = make_idle_files(run, "local", 1000)
    compile_plugins(run, "local", [ACCESS_LOG])
    agent = run.start(tailing(run, "local", {"interceptors": [ACCESS_LOG]}))
    wait_for_size(run.dir / "local.out", size)
    time.sleep(3)
    # Long enough for the slowest routine scan.
    before, seconds = agent.cpu(), 125
    time.sleep(seconds)
    share, own = (agent.cpu() - before) / seconds, agent.mebibytes("RssAnon")
    yield (
        "1,000 files and a plugin: "
        f"{share:.3%} of a core, {agent.mebibytes('VmRSS'):.1f} MiB resident, {own:.1f} MiB of it not the binary"
    )


def categories(run: Run) -> Iterator[str]:
    """Both runs do the same work per event, and differ only in how many files it goes to."""
    costs = []
    for digits in (0, 3):
        chain = [
            {"type": "extract", "pattern": rf"(?<last>\d{{{digits}}}) HTTP/"},
            {"type": "set", "category": "c{header.last}"},
        ]
        run.port, out = free_port(), run.dir / f"out{digits}"
        store = {"type": "file", "path": f"{out}/{{category}}_{{seq}}"}
        collector = run.start(run.edge_agent(f"central{digits}", {"central": {"listen": run.port}, "store": [store]}))
        source = {"type": "taildir", "paths": [run.input], "interceptors": chain}
        sender = run.edge_agent(
            f"agent{digits}", {"source": [source], "store": [{"type": "network", "address": f"localhost:{run.port}"}]}
        )
        subprocess.run([*sender, "--once"], check=True, capture_output=True)
        wait_for(lambda: sum(map(size_of, out.glob("*"))) == size_of(run.input), "the output")  # noqa: B023
        costs.append((collector.cpu(), collector.mebibytes(), len(list(out.iterdir()))))
        run.end()
    (one, _, _), (many, memory, files) = costs
    yield (
        f"{files:,} interleaved categories: "
        f"{one / many:.0%} of the collector's speed with one ({many:.2f} and {one:.2f} CPU s), {memory:.0f} MiB"
    )


def agents(run: Run) -> Iterator[str]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    command = run.edge_agent(
        "central", {"central": {"listen": run.port}, "store": [{"type": "file", "path": "{category}.out"}]}
    )
    collector = run.start(command)
    wait_for(lambda: is_listening(run.port), "the collector")
    crowd, lines = fleet.connect(run.tls, run.port, 2000), (b"x" * 199 + b"\n") * 20
    greeted = collector.cpu()
    for agent in crowd * 12:
        agent.log(b"crowd", lines)
    wait_for_size(run.dir / "crowd.out", 12 * len(crowd) * len(lines))
    each = (collector.cpu() - greeted) / (12 * len(crowd))
    yield f"{greeted / len(crowd) * 1e3:.1f} ms of CPU a connection, {each * 1e6:.0f} µs a frame of 20 lines"
    began = time.monotonic()
    status = json.loads(
        subprocess.run([BINARY, "status", "--hosts", "--json", *command[1:]], capture_output=True, check=True).stdout
    )
    yield f"status --hosts for {len(status['hosts']):,} agents: {(time.monotonic() - began) * 1000:.0f} ms"

    link = [{"type": "network", "address": f"localhost:{run.port}"}]
    run.start(tailing(run, "quiet", {"category": "quiet"}, store=link))
    run.start(
        run.edge_agent(
            "flood",
            {
                "source": [
                    {"type": "exec", "command": f"for i in 1 2 3; do cat {run.input}; done", "category": "flood"}
                ],
                "store": link,
            },
        )
    )
    delays: list[float] = []
    while size_of(run.dir / "flood.out") < 3 * size_of(run.input):
        began = time.monotonic()
        with (run.dir / "quiet.in/0.log").open("a") as log:
            log.write("x\n")
        wait_for_size(run.dir / "quiet.out", 2 * len(delays) + 2)
        delays.append((time.monotonic() - began) * 1000)
        time.sleep(0.05)
    yield (
        "a quiet agent beside a flood and 2,000 others, write to stored: "
        f"median {statistics.median(delays):.0f} ms, worst {max(delays):.0f} ms"
    )
    yield f"the collector's peak memory: {collector.mebibytes():.0f} MiB"


def watching(run: Run) -> Iterator[str]:
    """What an open page and a scrape each second ask for, as a share of a flood's work."""
    agent = run.start(tailing(run, "local", http={"listen": run.port}))
    wait_for(lambda: is_listening(run.port) and (run.dir / "local/token").exists(), "the page")
    token, opener = (run.dir / "local/token").read_text(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    line = run.input.open("rb").read(250_000).rsplit(b"\n", 1)[0] + b"\n"

    def second(paths: list[str]) -> None:
        for path in paths:
            request = f"http://127.0.0.1:{run.port}/{path}?token={token}"
            if path == "api/tail":
                pending = subprocess.Popen(
                    [
                        "python3",
                        "-c",
                        f"import urllib.request as u; u.build_opener(u.ProxyHandler({{}})).open({request!r}).read()",
                    ]
                )
                time.sleep(0.15)
            else:
                opener.open(request).read()
        with (run.dir / "local.in/0.log").open("ab") as log:
            log.write(line)
        if paths:
            pending.wait()
        time.sleep(0.05)

    costs = []
    for paths in ([], ["metrics", "api/status", "api/tail"]):
        before = agent.cpu()
        for _ in range(40):
            second(paths)
        costs.append((agent.cpu() - before) / 40)
    began = time.monotonic()
    rate = flood(run, "local", agent) / (time.monotonic() - began)
    extra = costs[1] - costs[0]
    yield f"metrics and an open page: {extra * 1000:.2f} ms of CPU a second, {extra / rate:.1%} of what a flood takes"


def endurance(run: Run) -> Iterator[str]:
    """100 million events through a plugin."""
    compile_plugins(run, "local", [ACCESS_LOG])
    line = '203.0.113.7 - - [t] "GET /" 404 1'
    source = {"type": "exec", "command": f"yes '{line}' | head -n 100000000", "interceptors": [ACCESS_LOG]}
    command = run.edge_agent("local", {"source": [source], "store": [{"type": "null"}]})
    agent, samples = run.start(command), dict[int, float]()
    for millions in (10, 50, 100):

        def reached(events: int = millions * 1_000_000) -> bool:
            time.sleep(0.1)
            answer = subprocess.run([BINARY, "status", "--json", *command[1:]], capture_output=True).stdout
            return bool(answer) and json.loads(answer)["events"]["delivered"] >= events

        wait_for(reached, "the events", 600)
        samples[millions] = agent.mebibytes()
    yield "peak memory after " + ", ".join(
        f"{millions} million events: {size:.0f} MiB" for millions, size in samples.items()
    )


def plugins(run: Run) -> Iterator[str]:
    """Plugins alone, and access-log beside the same code compiled natively. Each is the median of five turns."""
    alone = f"{BINARY} plugin run {{}} {run.input}"
    commands = {
        "access-log": alone.format("access-log --set=drop_status=[200] --set=mask_ip=true"),
        "access-log, native": "cargo test -qr --target-dir ../target/plugins -p access-log -- --ignored --nocapture",
        "redact": alone.format("redact"),
        "sample": alone.format("sample --set=one_in=10"),
    }
    for language in ["rust", "c", "python", "js"]:
        project = run.dir / language
        subprocess.run([BINARY, "plugin", "new", language, "--lang", language], cwd=run.dir, capture_output=True)
        env = os.environ | {"RUSTC": os.environ.get("GUEST_RUSTC", "rustc")}
        if subprocess.run([BINARY, "plugin", "build", project], env=env, capture_output=True).returncode == 0:
            plugin = f"{BINARY} plugin run {project}/{language}.wasm --set=word=Firefox"
            commands[f"the {language} example"] = f"head -n 200000 {run.input} > {project}/in; {plugin} {project}/in"
        else:
            yield f"the {language} example: not measured, since it does not build here"

    def cost(name: str) -> int:
        command = f"LOG={run.input} {commands[name]}" + ("" if "native" in name else " > /dev/null")
        ended = subprocess.run(command, shell=True, cwd="plugins", capture_output=True, text=True, check=True)
        return int(re.findall(r"(\d+) ns per event", ended.stdout + ended.stderr)[0])

    turns = [{name: cost(name) for name in commands} for _ in range(5)]
    for name in commands:
        yield f"{name}: {statistics.median(turn[name] for turn in turns):,} ns per event"


PROBES: dict[str, Callable[[Run], Iterator[str]]] = {
    "neighbours": neighbours,
    "start-up": start_up,
    "idle": idle,
    "categories": categories,
    "agents": agents,
    "watching": watching,
    "endurance": endurance,
    "plugins": plugins,
}
