"""The first things that a new user types."""

import os
import pty
import re
import shlex
import shutil
import subprocess

import pytest
from rig import BINARY, ROOT, append, file, free_port, network, numbered, tail, wait_for


def test_the_demo_checks_its_totals_and_ends(rig):
    output = rig.run("demo", env={**rig.env, "TMPDIR": str(rig.dir)}).stdout
    assert "Lost: 0. Repeated: 0." in output
    assert all(path.stat().st_size for path in rig.dir.glob("edge-agent-demo-*/collector-?/logs/web.log"))
    assert str(next(rig.dir.glob("edge-agent-demo-*"))) in output


def test_the_directions_of_a_collector_with_no_file_work(rig):
    port, directions = free_port(), rig.dir / "directions"
    rig.spawn(BINARY, "--central", "--listen", f"127.0.0.1:{port}", stdout=directions.open("w"), env=rig.env)
    wait_for(lambda: "--tls-dir" in directions.read_text())
    rig.run(*shlex.split(re.search(r"edge-agent (cert issue .*)", directions.read_text())[1]))
    rig.run("cert", "issue", "web-2", "--out", "web-2")
    append(rig.input, "a\nlast")
    to = ["--to", f"127.0.0.1:{free_port()}", "--to", f"localhost:{port}"]
    for name in ("web-1", "web-2"):
        result = rig.run(
            "--tail", "*.log", *to, "--category", "web", "--tls-dir", name, "--data-dir", f"{name}/d", "--once"
        )
        assert "read 2, delivered 2" in result.stdout
    logs = rig.dir / "home/.local/share/edge-agent/central/logs/web"
    wait_for(lambda: "".join(path.read_text() for path in sorted(logs.glob("*_000000.log"))) == "a\nlast\n" * 2)


def test_once_fails_at_its_deadline_and_the_next_run_delivers(rig):
    collector = rig.collector()
    append(rig.input, numbered(0, 10))
    agent = rig.agent(store=network(collector))
    result = agent.once("--deadline", "6s", check=False)
    assert result.returncode == 1 and "undelivered 10" in result.stdout and "cannot connect" in result.stderr
    collector.start()
    assert "read 0, delivered 10" in agent.once().stdout
    collector.expect(numbered(0, 10))


def test_once_draws_a_bar_only_on_a_terminal(rig):
    append(rig.input, numbered(0, 100))
    agent = rig.agent(tail(rate_limit=200))
    ours, theirs = pty.openpty()
    subprocess.run(
        [BINARY, "--once", "--config", agent.config], stderr=theirs, env={**rig.env, "TERM": "xterm"}, check=True
    )
    assert b"delivered" in os.read(ours, 65536)
    append(rig.input, numbered(0, 100))
    assert agent.once().stderr == ""


def test_stdout_gets_only_events(rig):
    append(rig.input, "a\nb\n")
    assert rig.agent(store={"type": "stdout"}).once().stdout == "a\nb\n"


def test_routing_is_exact_then_longest_pattern_then_default(rig):
    names = ["web", "web.api", "web.api.v2", "db", "debug1"]
    for name in names:
        append(rig.dir / name, name + "\n")
    routes = {"exact": ["web.api"], "short": ["web*"], "long": ["web.api*"], "rest": []}
    stores = [file(f"{name}/log", categories=categories) for name, categories in routes.items()]
    agent = rig.agent(
        [tail(f"../{name}", category=name) for name in names], [*stores, {"type": "null", "categories": ["debug*"]}]
    )
    agent.once()
    assert [agent.stored(name) for name in routes] == [b"web.api\n", b"web\n", b"web.api.v2\n", b"db\n"]


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ('[[store]]\ntype = "file"\npath = "x"\nrotate_sise = "1GiB"', 6, "did you mean `rotate_size`?"),
        ('[[store]]\ntype = "file"\npath = "{categry}"', 5, "did you mean `category`?"),
        ('[[store]]\ntype = "network"\naddress = "logs"', 5, "is not HOST:PORT"),
        ('[[store]]\ntype = "failover"\nstores = [\n{ type = "network", address = "a:1" }]', 6, "cert issue"),
        ('interceptors = [{ type = "wasm", plugin = "acess-log" }]\n[[store]]\ntype = "null"', 3, "`access-log`"),
        (
            'interceptors = [{ type = "wasm", plugin = "access-log", config = { mask = 1 } }]\n'
            '[[store]]\ntype = "null"',
            3,
            "`mask_ip`",
        ),
    ],
)
def test_a_wrong_configuration_names_the_file_the_line_and_the_fix(rig, text, line, advice):
    (rig.dir / "a.toml").write_text(f'[[source]]\ntype = "stdin"\n{text}\n')
    for command in (["validate"], []):
        message = rig.fails(*command, "--config", "a.toml")
        assert f"a.toml:{line}: " in message and advice in message


def test_a_pattern_under_when_is_no_variable(rig):
    rig.agent(tail(interceptors=[{"type": "set", "category": "c", "when": r"\${1}"}])).run("validate")


def test_validate_touches_nothing(rig):
    agent = rig.agent(tail(interceptors=[{"type": "wasm", "plugin": "access-log"}]), network(free_port()))
    before = sorted(rig.dir.rglob("*"))
    assert "is valid" in agent.run("validate").stdout
    assert sorted(rig.dir.rglob("*")) == before


@pytest.mark.parametrize("example", sorted(ROOT.glob("conf/**/*.toml")), ids=lambda path: path.stem)
def test_each_example_is_valid(rig, example):
    rig.issue("any", "--collector", out="tls")
    rig.run("validate", "--config", shutil.copy(example, rig.dir))


def test_a_data_directory_serves_one_agent(rig):
    agent = rig.agent().start()
    assert "another edge-agent is using" in rig.fails("--config", agent.config)


def test_a_ca_is_never_overwritten_and_keys_are_private(rig):
    assert "holds a CA already" in rig.fails("cert", "init", "ca")
    rig.issue("a")
    assert {(rig.dir / path).stat().st_mode & 0o777 for path in ("ca/ca.key", "a/tls/key.pem")} == {0o600}


def test_once_fails_even_if_nobody_reads_its_totals(rig):
    append(rig.input, "a\n")
    agent, (closed, pipe) = rig.agent(store=network(free_port())), os.pipe()
    os.close(closed)
    assert subprocess.run([BINARY, "--once", "--deadline=1s", "--config", agent.config], stdout=pipe).returncode == 1


def test_a_replay_finds_the_configuration_of_the_spool_that_it_finds(rig):
    (home := rig.dir / "home/.config/edge-agent").mkdir(parents=True)
    (home / "agent.toml").write_text('source = [{ type = "stdin" }]\nstore = [{ type = "null" }]')
    sources = f'source = [{{ type = "taildir", paths = ["{rig.input}"] }}]\ncentral.tls = false\n'
    (home / "central.toml").write_text(sources + 'store = [{ type = "null", categories = ["other"] }]')
    append(rig.input, "a\n")
    assert "dead letters 1" in rig.run("--central", "--once").stdout
    assert "1 of them failed again" in rig.run("spool", "replay").stdout
