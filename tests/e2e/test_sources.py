"""Every source, fed by the real tools."""

import gzip
import json
import os
import random
import signal
import socket
import ssl
import subprocess
import time
from pathlib import Path

import pytest
from rig import BEFORE_A_SCAN, append, file, free_port, numbered, tail, wait_for

JSON = file(format="json")


def test_new_files_and_directories_are_picked_up_at_once(rig):
    agent = rig.agent(tail("../logs/**/*.log", exclude=["skip*"])).start()
    agent.wait_for_log("logs does not exist")
    for number, name in enumerate(["a.log", "x/y/b.log", "x/y/c.log"]):
        path = rig.dir / "logs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        append(path.with_name("skip.log"), "no\n")
        append(path, numbered(number, number + 1))
        agent.wait_for_count("read", number + 1, BEFORE_A_SCAN)
        agent.expect(numbered(0, number + 1))
    assert agent.log().count("logs does not exist") == 1


@pytest.mark.parametrize("glob", ["in.log", "in.log*"])
@pytest.mark.parametrize("state", ["running", "paused", "stopped"])
@pytest.mark.parametrize(
    "style", ["create", "copytruncate", "create\ncompress", "copytruncate\ncompress\ndelaycompress"]
)
def test_logrotate(rig, glob, state, style):
    (rig.dir / "rotate.conf").write_text(f"{rig.input} {{\nrotate 20\n{style}\n}}\n")
    (rig.dir / "rotate.conf").chmod(0o644)
    agent = rig.agent(tail(f"../{glob}"), spool={"max_size": "64KiB"})
    append(rig.input, numbered(0, 100))
    if state == "paused":
        (agent.dir / "out").write_text("in the way")
    agent.start().wait_for_count("read", 100)
    if state == "stopped":
        agent.expect(numbered(0, 100))
        agent.kill()
    for turn in range(6):
        append(rig.input, numbered(100 + turn * 5000, 5100 + turn * 5000))
        subprocess.run(["logrotate", "--force", "--state", "state", "rotate.conf"], cwd=rig.dir, check=True)
    append(rig.input, numbered(30_100, 30_200))
    if state == "paused":
        (agent.dir / "out").unlink()
    if state == "stopped":
        agent.start()
    agent.expect(numbered(0, 30_200))
    time.sleep(1.2)
    agent.expect(numbered(0, 30_200))


@pytest.mark.parametrize(("tool", "extension"), [("xz", ".xz"), ("bzip2", ".bz2"), ("zstd", ".zst")])
def test_unread_lines_come_from_each_kind_of_archive(rig, tool, extension):
    agent = rig.agent()
    append(rig.input, numbered(0, 100))
    agent.once()
    append(rig.input, numbered(100, 20_000))
    Path(f"{rig.input}.1{extension}").write_bytes(subprocess.check_output([tool, "-c", rig.input]))
    rig.input.unlink()
    append(rig.input, numbered(20_000, 20_100))
    agent.once()
    agent.expect(numbered(0, 20_100))


def test_a_new_directory_is_watched_while_a_file_is_busy(rig):
    (rig.dir / "logs/a").mkdir(parents=True)
    # So that the file is written to during a scan.
    for number in range(3000):
        (rig.dir / f"logs/a/{number}.log").touch()
    agent = rig.agent(tail("../logs/*/*.log")).start()
    writer = rig.writer(rig.dir / "logs/a/busy.log", rate=2000)
    for name in "bcdef":
        agent.wait_for_lines(writer.count + 200)
        (rig.dir / "logs" / name).mkdir()
    agent.wait_for_lines(writer.count + 200)


def test_rapid_renames_with_kills(rig):
    agent, chance = rig.agent().start(), random.Random(4)
    append(rig.input, numbered(0, 50))
    agent.expect(numbered(0, 50))
    for turn in range(1, 300):
        rig.input.rename(f"{rig.input}.{turn}")
        append(rig.input, numbered(turn * 50, turn * 50 + 50))
        time.sleep(chance.choice([0, 0, 0.003]))
        if turn % 40 == 0:
            agent.kill()
            agent.start(wait=False)
    agent.expect(numbered(0, 15_000))


def test_rotation_during_an_overflow_of_notifications(rig):
    agent = rig.agent().start()
    append(rig.input, numbered(0, 1))
    agent.expect(numbered(0, 1))
    agent.process.send_signal(signal.SIGSTOP)
    noise = [open(rig.dir / f"noise{number}", "wb", buffering=0) for number in range(2)]  # noqa: SIM115
    for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 10):
        noise[number % 2].write(b"x")
    rig.input.rename(f"{rig.input}.1")
    append(rig.input, numbered(1, 2))
    agent.process.send_signal(signal.SIGCONT)
    agent.expect(numbered(0, 2), BEFORE_A_SCAN)


@pytest.mark.skipif(os.geteuid() != 0, reason="a user namespace needs root here")
def test_with_no_watches_left_it_polls_and_names_the_limit(rig):
    agent = rig.agent()
    script = f"echo 0 > /proc/sys/user/max_inotify_watches && exec {rig.binary} --config {agent.config}"
    rig.spawn("unshare", "--map-root-user", "sh", "-c", script, stderr=(agent.dir / "log").open("w"))
    agent.wait_for_log("fs.inotify.max_user_watches")
    append(rig.input, "x\n")
    agent.expect(b"x\n", BEFORE_A_SCAN)


def test_polling_finds_writes_that_cause_no_notification(rig):
    (rig.dir / "elsewhere").mkdir()
    append(rig.input, "a\n")
    os.link(rig.input, rig.dir / "elsewhere/same")
    agent = rig.agent(tail(poll_interval="200ms")).start()
    agent.expect(b"a\n")
    append(rig.dir / "elsewhere/same", "b\n")
    agent.expect(b"a\nb\n", BEFORE_A_SCAN)


def test_more_files_than_descriptors(rig):
    for number in range(3000):
        append(rig.dir / f"{number}.log", numbered(number, number + 1))
    agent = rig.agent(tail("../*.log")).start(descriptors=128)
    agent.wait_for_lines(3000)
    for number in range(3000):
        append(rig.dir / f"{number}.log", numbered(3000 + number, 3001 + number))
    assert sorted(agent.wait_for_lines(6000)) == numbered(0, 6000).splitlines()
    assert "WARN" not in agent.log()


@pytest.mark.skipif(os.geteuid() != 0, reason="it drops root's privileges")
def test_an_unreadable_file_is_reported_once_and_read_when_it_can_be(rig):
    append(rig.input, "secret\n")
    rig.input.chmod(0)
    agent = rig.agent(tail(poll_interval="100ms"))
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", rig.binary, "--config", agent.config]
    assert subprocess.run([*powerless, "--once"], capture_output=True).returncode == 1
    rig.spawn(*powerless, stderr=(agent.dir / "log").open("w"))
    agent.wait_for_log("Permission denied")
    time.sleep(1)
    rig.input.chmod(0o644)
    agent.expect(b"secret\n")
    assert agent.log().count("grant the agent's user read access") == 1


def test_positions_outlive_a_change_of_the_globs(rig):
    append(rig.input, "a\n")
    agent = rig.agent()
    agent.once()
    append(rig.input, "b\n")
    agent.configure(source=[tail("../*.log", category="other")]).once()
    agent.expect(b"a\nb\n")


def test_a_cutover_from_flume_neither_repeats_nor_skips(rig):
    append(rig.input, numbered(0, 10))
    position = {"inode": rig.input.stat().st_ino, "pos": len(numbered(0, 4)), "file": str(rig.input)}
    (rig.dir / "flume.json").write_text(json.dumps([position]))
    rig.input.rename(f"{rig.input}.1")
    append(rig.input, numbered(10, 12))
    agent = rig.agent(tail(str(rig.input), import_positions="../flume.json"))
    agent.once()
    agent.once()
    agent.expect(numbered(4, 12))


def test_container_logs_with_traces(rig):
    lines = ["P ERROR a", "F  long one", "F \tat x", "F next"]
    append(rig.input, "".join(f"2026-01-02T03:04:05Z stdout {line}\n" for line in lines))
    agent = rig.agent(tail(format="cri", multiline="java"), JSON).start()
    agent.wait_for_count("read", 2, BEFORE_A_SCAN)
    agent.wait_for_lines(2)
    assert [event["body"] for event in agent.events()] == ["ERROR a long one\n\tat x", "next"]
    assert agent.events()[0]["timestamp"] == "2026-01-02T03:04:05Z"


def test_a_rate_limit_slows_and_drops_nothing(rig):
    append(rig.input, numbered(0, 3000))
    began = time.monotonic()
    agent = rig.agent(tail(rate_limit=1000)).start()
    time.sleep(1)
    assert agent.stored().count(b"\n") <= (time.monotonic() - began) * 1000 + 250
    agent.expect(numbered(0, 3000))


def test_stdin_ends_the_agent_once_it_is_delivered(rig):
    agent = rig.agent({"type": "stdin"})
    agent.run(input=numbered(0, 50_000).decode() + "last")
    assert agent.stored() == numbered(0, 50_000) + b"last\n"


def alive(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def test_exec_restarts_with_backoff_logs_stderr_and_leaves_no_zombie(rig):
    agent = rig.agent({"type": "exec", "command": "echo out; echo oops >&2; exit 3", "restart": True}).start()
    time.sleep(2.5)
    assert 3 <= len(agent.wait_for_lines(3)) <= 8
    assert "exit status: 3 after: oops" in agent.log()
    children = [
        pid
        for task in Path(f"/proc/{agent.process.pid}/task").iterdir()
        for pid in (task / "children").read_text().split()
    ]
    assert len(children) <= 2


def test_exec_every_runs_a_list_without_a_shell(rig):
    agent = rig.agent({"type": "exec", "command": ["echo", "$HOME; x"], "every": "200ms"}).start()
    assert set(agent.wait_for_lines(4)) == {b"$HOME; x"}


@pytest.mark.parametrize("ending", ["stop", "kill", "hangup"])
def test_no_child_outlives_the_agent_or_its_source(rig, ending):
    agent = rig.agent({"type": "exec", "command": "trap '' TERM; sleep 300 & echo $!; echo $$; wait"}).start()
    pids = [int(line) for line in agent.wait_for_lines(2)]
    assert all(map(alive, pids)) and os.getpgid(pids[0]) != os.getpgid(agent.process.pid)
    if ending == "hangup":
        agent.configure(source=[tail()]).process.send_signal(signal.SIGHUP)
    else:
        getattr(agent, ending)()
    wait_for(lambda: not any(map(alive, pids)), timeout=4)


def test_netcat_with_real_nc(rig):
    port = free_port()
    places = [port, f"udp:{port}", "unix:lines.sock"]
    agent = rig.agent([{"type": "netcat", "listen": place} for place in places]).start()
    clients = [["-N", "127.0.0.1", str(port)], ["-u", "-w1", "127.0.0.1", str(port)], ["-N", "-U", "lines.sock"]]
    for count, words in enumerate(clients, 1):
        subprocess.run(["nc", *words], input=b"a\r\n\nb", cwd=agent.dir, check=True, timeout=10)
        agent.expect(b"a\n\nb\n" * count)


def test_what_netcat_acknowledged_survives_a_kill(rig):
    port = free_port()
    agent = rig.agent({"type": "netcat", "listen": port, "ack": True, "max_event_size": 100}).start()
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(b"x" * 150 + b"\n" + numbered(0, 999))
        assert client.makefile("rb").read(3000) == b"OK\n" * 1000
        agent.kill()
    agent.start().expect(b"x" * 100 + b"\n" + b"x" * 50 + b"\n" + numbered(0, 999))


def test_netcat_limits_connections_and_idle_time(rig):
    port = free_port()
    agent = rig.agent({"type": "netcat", "listen": port, "max_connections": 2, "idle_timeout": "3s"}).start()
    first, second, third = (socket.create_connection(("127.0.0.1", port), timeout=15) for _ in range(3))
    assert third.recv(1) == b""
    first.sendall(b"half")
    assert (first.recv(1), second.recv(1)) == (b"", b"")
    agent.expect(b"half\n")
    assert "max_connections" in agent.log()


def test_netcat_over_tls_stamps_the_clients_name(rig):
    port = free_port()
    agent = rig.agent({"type": "netcat", "listen": port, "tls": True, "ack": True}, JSON)
    rig.issue("agent", "--collector", "--san", "localhost")
    rig.issue("client")
    agent.start()
    context = ssl.create_default_context(cafile=rig.dir / "ca/ca.pem")

    def send():
        with context.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname="localhost") as client:
            client.sendall(b"x\n")
            return client.recv(3)

    with pytest.raises(OSError):
        send()
    context.load_cert_chain(rig.dir / "client/tls/cert.pem", rig.dir / "client/tls/key.pem")
    assert send() == b"OK\n"
    agent.wait_for_lines(1)
    assert [event["headers"]["agent"] for event in agent.events()] == ["client"]


def test_datagrams_that_the_kernel_drops_are_counted(rig):
    port = free_port()
    agent = rig.agent({"type": "netcat", "listen": f"udp:{port}"}, {"type": "null"}).start()
    agent.process.send_signal(signal.SIGSTOP)
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        for _ in range(1000):
            client.sendto(b"x" * 60_000, ("127.0.0.1", port))
    agent.process.send_signal(signal.SIGCONT)
    agent.wait_for_log("faster than it could take them")


def test_syslog_from_real_logger(rig):
    port = free_port()
    agent = rig.agent(
        [{"type": "syslog", "listen": place, "body": "message"} for place in (port, "unix:log.sock")], JSON
    ).start()
    remote = ["--server", "127.0.0.1", "--port", str(port)]
    ways = [[*remote, "--udp"], [*remote, "--tcp"], [*remote, "--tcp", "--octet-count"], ["--socket", "log.sock"]]
    for words in ([*way, form] for way in ways for form in ("--rfc3164", "--rfc5424")):
        subprocess.run(
            ["logger", *words, "--tag", "shop", "--id=7", "-p", "local3.err", "it broke"], cwd=agent.dir, check=True
        )
    assert len(agent.wait_for_lines(8)) == 8
    for event in agent.events():
        assert event["body"] == "it broke"
        assert event["headers"].items() >= {"app": "shop", "pid": "7", "facility": "local3", "severity": "err"}.items()


@pytest.mark.parametrize("framing", ["traditional", "octet-counted"])
def test_syslog_from_real_rsyslog(rig, framing):
    port = free_port()
    agent = rig.agent({"type": "syslog", "listen": port, "body": "message"}).start()
    append(rig.input, numbered(0, 5000))
    (rig.dir / "rsyslog.conf").write_text(
        f'global(workDirectory="{rig.dir}") module(load="imfile") input(type="imfile" file="{rig.input}" tag="app:")\n'
        f'if $syslogtag == "app:" then action(type="omfwd" target="127.0.0.1" port="{port}" '
        f'protocol="tcp" TCP_Framing="{framing}")\n'
    )
    rig.spawn("rsyslogd", "-n", "-f", rig.dir / "rsyslog.conf", "-i", rig.dir / "pid")
    agent.expect(numbered(0, 5000))


@pytest.fixture
def log(rig):
    """Writes numbers to a journal, the even ones from unit a and the odd from b. Each call is another boot."""
    (rig.dir / "journal").mkdir()

    def log(start, stop):
        stamp = "__REALTIME_TIMESTAMP={}\n__MONOTONIC_TIMESTAMP={}\n_BOOT_ID=" + f"{start + 1:032x}"
        entries = [
            stamp.format(1_700_000_000_000_000 + n, n + 1) + f"\n_SYSTEMD_UNIT={'ab'[n % 2]}.service\nMESSAGE={n}\n\n"
            for n in range(start, stop)
        ]
        remote = ["/lib/systemd/systemd-journal-remote", "--output", rig.dir / "journal/test.journal", "-"]
        subprocess.run(remote, input="".join(entries), text=True, check=True, capture_output=True)

    return log


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([{"p": "a", "q": "b"}, {"q": "b"}, {"r": "b"}], {"p": "0", "q": "13", "r": "5"}),
        ([{"p": "a", "q": "b"}, {"q": "b"}, {"r": "a", "s": "b"}], {"p": "0", "q": "13", "r": "24", "s": "5"}),
        ([{"p": "a"}, {"q": "b"}], {"p": "0", "q": "13"}),
        ([{"p": "ab"}, {"q": "a", "r": "b"}], {"p": "01", "q": "2", "r": "3"}),
        ([{"p": "b"}, {"p": "ab"}, {"p": ""}], {"p": "12345"}),
    ],
)
def test_a_renamed_journald_source_goes_on_from_one_that_read_its_units(rig, log, turns, expected):
    agent = rig.agent(store=file("out/{category}", newline="never"))
    for turn, units_by_category in enumerate(turns):
        log(2 * turn, 2 * turn + 2)
        sources = [
            {"type": "journald", "dir": "../journal", "category": category, "units": list(units)}
            for category, units in units_by_category.items()
        ]
        agent.configure(source=sources).once()
    assert {path.name: path.read_text() for path in agent.files()} == expected


def test_journald_resumes_at_its_cursor(rig, log):
    log(0, 50)
    log(50, 100)
    agent = rig.agent({"type": "journald", "dir": "../journal", "units": ["a.service"]}, JSON).start()
    agent.wait_for_lines(50)
    log(100, 200)
    agent.wait_for_lines(100)
    agent.kill()
    log(200, 300)
    agent.once()
    assert [event["body"] for event in agent.events()] == [str(number) for number in range(0, 300, 2)]
    assert agent.events()[0]["headers"]["unit"] == "a.service"


def drop(directory, name, data, age=10):
    directory.mkdir(exist_ok=True)
    (directory / ".new").write_bytes(data)
    os.utime(directory / ".new", (time.time() - age,) * 2)
    (directory / ".new").rename(directory / name)


def test_two_spooldir_sources_share_a_directory(rig):
    sources = [{"type": "spooldir", "dir": "../inbox", "when_done": "keep", "include": f"{name}*"} for name in "ab"]
    agent = rig.agent(sources)
    for name in "ab":
        drop(rig.dir / "inbox", name, f"{name}\n".encode(), age=100)
    for turn in range(5):
        if turn == 1:
            (rig.dir / "inbox/a").rename(rig.dir / "inbox/a2")
        agent.once()
    assert sorted(agent.stored().split()) == [b"a", b"b"]


@pytest.mark.parametrize("when_done", ["rename", "delete", "keep"])
def test_spooldir_is_exactly_once_across_kills(rig, when_done):
    inbox, chance = rig.dir / "inbox", random.Random(5)
    agent = rig.agent({"type": "spooldir", "dir": "../inbox", "when_done": when_done})
    for number in range(30):
        data = numbered(number * 10_000, number * 10_000 + 10_000)
        drop(
            inbox,
            *((f"{number}.gz", gzip.compress(data, 1)) if number % 2 else (f"{number}", data[:-1])),
            age=1000 - number,
        )
    for _ in range(15):
        agent.start()
        time.sleep(chance.uniform(0, 0.03))
        agent.kill()
    agent.once()
    assert agent.stored() == numbered(0, 300_000)
    marked = [path.suffix == ".COMPLETED" for path in inbox.iterdir()]
    assert marked == {"rename": [True] * 30, "delete": [], "keep": [False] * 30}[when_done]


def test_spooldir_takes_a_reused_name_a_slow_writer_and_a_broken_archive(rig):
    inbox = rig.dir / "inbox"
    drop(inbox, "broken.gz", b"not gzip at all, whatever its name says")
    agent = rig.agent({"type": "spooldir", "dir": "../inbox"}).start()
    for count in (1, 2):
        drop(inbox, "a", b"same\n")
        wait_for(lambda: not (inbox / "a").exists())
        agent.expect(b"same\n" * count)
    with open(inbox / "slow", "wb", buffering=0) as slow:
        slow.write(b"ha")
        time.sleep(2)
        slow.write(b"lf\n")
    agent.expect(b"same\nsame\nhalf\n")
    wait_for(
        lambda: (
            {path.name for path in inbox.iterdir()} == {"a.COMPLETED", "a.1.COMPLETED", "slow.COMPLETED", "broken.gz"}
        )
    )
    assert agent.log().count("archive is damaged") == 1
