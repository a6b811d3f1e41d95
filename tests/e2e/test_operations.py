"""Changing a running agent, and seeing inside it."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections import Counter

import pytest
from rig import ROOT, append, file, free_port, network, numbered, tail, wait_for


def get(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_reloads_of_both_tiers_under_load_lose_and_repeat_nothing(rig):
    collector = rig.collector().start()
    agent = rig.agent(store=network(collector)).start()
    writer = rig.writer()
    for turn in range(12):
        time.sleep(0.1)
        agent.reload(
            source=[tail(category=f"c{turn % 2}", max_event_size=1000 + turn % 3)],
            store=[network(collector, name=f"s{turn % 3}")],
        )
        collector.reload(
            store=[file(categories=["c0", "c1", "default", f"x{turn}"])],
            central={**collector.settings["central"], "deny": [f"x{turn // 3}"]},
        )
    collector.expect(writer.close())


def test_a_bad_reload_keeps_the_old_configuration(rig):
    agent, taken = rig.agent().start(), socket.create_server(("127.0.0.1", 0))
    for source, cause in [
        ({"type": "tail"}, "taildir"),
        ({"type": "netcat", "listen": taken.getsockname()[1]}, "cannot listen"),
    ]:
        agent.configure(source=[source])
        assert cause in rig.fails("reload", "--config", agent.config)
    assert "old configuration stays" in agent.run("status").stdout
    append(rig.input, "still\n")
    agent.expect(b"still\n")
    agent.reload(source=[tail()])
    assert agent.status()["healthy"]


def test_a_reload_keeps_connections_and_takes_up_a_changed_plugin(rig):
    port = free_port()
    shutil.copy(ROOT / "plugins/dist/json.wasm", rig.dir / "p.wasm")
    agent = rig.agent(
        {"type": "netcat", "listen": port, "interceptors": [{"type": "wasm", "plugin": "../p.wasm"}]}
    ).start()
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(b"a@example.org\nb@exa")
        agent.expect(b"a@example.org\n")
        shutil.copy(ROOT / "plugins/dist/redact.wasm", rig.dir / "p.wasm")
        agent.process.send_signal(signal.SIGHUP)
        agent.wait_for_log("reloaded")
        client.sendall(b"mple.org\n")
        agent.expect(b"a@example.org\n[REDACTED]\n")


def test_a_backlog_follows_a_removed_store_and_stays_with_one_that_lost_its_category(rig):
    late = rig.collector()
    for name in "ab":
        append(rig.dir / name, numbered(0, 100).replace(b"line", name.encode()))
    sources = [tail(f"../{name}", category=name) for name in "ab"]
    agent = rig.agent(sources, [network(free_port(), categories=["a"]), network(late, categories=["b"])]).start()
    wait_for(lambda: [store["queued"] for store in agent.status()["stores"]] == [100, 100])
    # Neither collector is there, and a store waits 10 s for one.
    agent.configure(store=[file(), network(late, categories=["other"])]).run("reload", timeout=8)
    append(rig.dir / "b", "b new\n")
    agent.expect(numbered(0, 100).replace(b"line", b"a") + b"b new\n")
    late.start().expect(numbered(0, 100).replace(b"line", b"b"))


def test_a_bad_fragment_is_skipped_and_reported_and_a_shared_file_too(rig):
    agent = rig.agent(include=["conf.d/*.toml"])
    fragments = agent.dir / "conf.d"
    fragments.mkdir()
    (fragments / "good.toml").write_text('[[source]]\ntype = "taildir"\npaths = ["../../good.log"]\n')
    (fragments / "typo.toml").write_text('[[source]]\ntype = "taildir"\npath = "x"\n')
    (fragments / "store.toml").write_text('[[store]]\ntype = "null"\n')
    append(rig.dir / "good.log", "good\n")
    assert "typo.toml:3" in rig.fails("validate", "--config", agent.config)
    agent.start().expect(b"good\n")
    assert all(name in agent.run("status").stdout for name in ("typo.toml:3", "store.toml:1"))
    (fragments / "good.toml").write_text("broken now")
    assert "good.toml:1" in agent.run("reload").stderr
    append(rig.dir / "good.log", "runs on\n")
    agent.expect(b"good\nruns on\n")
    agent.reload(source=[tail("../g*.log")])
    wait_for(lambda: "good.log too" in agent.run("status").stdout)


@pytest.mark.parametrize("by", ["name", "serial"])
def test_deny_cuts_off_a_connected_host_and_no_other(rig, by):
    collector = rig.collector().start()
    stolen, honest = (
        rig.agent(tail(f"../{name}.log"), network(collector), name=name).start() for name in ("stolen", "honest")
    )
    wait_for(lambda: len(collector.status("--hosts")["hosts"]) == 2)
    serial = subprocess.run(
        ["openssl", "x509", "-noout", "-serial", "-in", stolen.dir / "tls/cert.pem"], capture_output=True, text=True
    ).stdout
    collector.reload(
        central={**collector.settings["central"], "deny": ["stolen" if by == "name" else serial.strip()[7:]]}
    )
    for name in ("stolen", "honest"):
        append(rig.dir / f"{name}.log", name + "\n")
    stolen.wait_for_log("listed under `deny`")
    collector.expect(b"honest\n")
    assert honest.process.poll() is None and "refused" in collector.run("status", "--hosts").stdout


def test_a_ca_is_replaced_with_reloads_alone(rig):
    collector = rig.collector().start()
    agent, writer = rig.agent(store=network(collector)).start(), rig.writer(rate=2000)
    rig.run("cert", "init", "new-ca")
    old, new = ((rig.dir / name / "ca.pem").read_text() for name in ("ca", "new-ca"))
    for trusted, reissued in [(old + new, []), (old + new, [agent]), (old + new, [collector]), (new, [])]:
        for node in (agent, collector):
            if node in reissued:
                rig.issue(node.name, "--collector", "--san", "127.0.0.1", ca="new-ca")
            (node.dir / "tls/ca.pem").write_text(trusted)
            node.reload()
    collector.expect(writer.close())
    shutil.copy(agent.dir / "tls/key.pem", collector.dir / "tls/key.pem")
    assert "is not the key of" in rig.fails("reload", "--config", collector.config)


def test_missing_logs_are_explained_from_the_collector_and_then_on_the_host(rig):
    collector = rig.collector().start()
    append(rig.input, "x\n")
    proxy = rig.proxy(collector)
    agent = rig.agent(store=network(proxy), name="web-1", spool={"max_size": "32KiB"}).start()
    collector.expect(b"x\n")
    assert agent.run("status").stdout.startswith("All is well.")
    [host] = wait_for(lambda: [host for host in collector.status("--hosts")["hosts"] if host["complete_until"]])
    assert (
        host["connected"]
        and host["config_hash"] == agent.status()["config_hash"]
        and host["version"] in rig.run("--version").stdout
    )
    assert time.time() - 30 < host["complete_until"] <= time.time() < host["certificate_expires"]

    wait_for(lambda: list((collector.dir / "state").glob("hosts.json")))
    proxy.close()
    # It does not compress, so that the queue in memory cannot take it all before the spool is full.
    append(rig.input, random.Random(1).randbytes(16 << 20))
    collector.kill()
    collector.start()
    assert "web-1" in (told := collector.run("status", "--hosts").stdout) and "silent" in told
    agent.wait_for_log("is at its limit")
    told = agent.run("status", "--files").stdout
    assert told.startswith("Not delivering") and "cannot connect" in told and "paused: the spool is full" in told
    [state] = agent.status("--files")["files"]
    assert state["offset"] + state["lag"] == rig.input.stat().st_size and state["lag"] > 0
    assert "events wait for 127.0.0.1" in agent.run("spool", "inspect").stdout


def test_only_the_owner_can_open_the_control_socket(rig):
    agent = rig.agent(data_dir="a-long-name-" * 15).start()
    [path] = agent.dir.glob("*/control.sock")
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert agent.status()["pid"] == agent.process.pid
    agent.stop()
    assert "no agent is running" in rig.fails("status", "--config", agent.config)


def test_tap_selects_and_a_stuck_viewer_slows_nothing(rig):
    collector = rig.collector().start()
    sources = [tail(category="web"), tail("../db.log", category="db")]
    rig.agent(sources, network(collector), name="web-1").start()
    taps = {"chosen": ["w*", "--host", "web-1"], "none": ["--host", "web-2"]}
    for name, words in taps.items():
        rig.spawn(rig.binary, "tap", *words, "--config", collector.config, stdout=(rig.dir / name).open("w"))
    wait_for(
        lambda: (
            append(rig.dir / "db.log", "no\n") or append(rig.input, "a\x1b[2J\n") or (rig.dir / "chosen").read_text()
        )
    )
    assert set((rig.dir / "chosen").read_text().splitlines()) == {r"a\u{1b}[2J"} and not (rig.dir / "none").read_text()
    rig.spawn(rig.binary, "tap", "--config", collector.config, stdout=subprocess.PIPE)
    time.sleep(0.3)
    append(rig.input, numbered(0, 1_000_000))
    wait_for(lambda: collector.status()["events"]["delivered"] > 1_000_000)
    assert collector.proc("VmHWM") < 64 << 10


def test_top_in_a_terminal(rig):
    agent = rig.agent(tail(category="web\x1b[2J", name="taildir:")).start()
    rig.writer(rate=1000)
    tmux = ["tmux", "-S", rig.dir / "tmux"]
    subprocess.run(
        [*tmux, "new", "-d", "-x", "110", "-y", "20", f"{rig.binary} top --config {agent.config}"], check=True
    )

    def rates():
        lines = subprocess.run([*tmux, "capture-pane", "-p"], capture_output=True, text=True).stdout.splitlines()
        rows = [line.split() for line in lines if line.startswith(("taildir:", r"web\u{1b}", "file:"))]
        return len(rows) == 3 and all(500 < int(row[1].replace(",", "")) < 2000 for row in rows)

    try:
        wait_for(rates, timeout=15)
    finally:
        subprocess.run([*tmux, "send-keys", "q"], check=True)
    wait_for(lambda: subprocess.run([*tmux, "has-session"], capture_output=True).returncode)


def test_metrics_pass_promtool_and_the_counters_balance(rig):
    port = free_port()
    chain = [
        {"type": "filter", "drop": "^noise"},
        {"type": "extract", "pattern": r"^(?<c>\S+)"},
        {"type": "set", "category": "{header.c}"},
    ]
    stores = [file(categories=["ok*"]), network(free_port(), categories=["late", "ok0"])]
    append(rig.input, "".join(f'noise\nok{number}"\\ a\nlate b\nunrouted c\n' for number in range(1000)))
    agent = rig.agent(tail(interceptors=chain), stores, http={"listen": port}).start()
    expected = {"read": 4000, "added": 0, "delivered": 1000, "filtered": 1000, "queued": 1000, "dead": 1000, "lost": 0}
    wait_for(lambda: agent.status()["events"] == expected, what=agent.status)
    text = get(f"http://127.0.0.1:{port}/metrics")[1]
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    totals = Counter()
    for line in text.splitlines():
        totals[line.split("{")[0].split()[0].removeprefix("edge_agent_")] += (
            0 if line.startswith("#") else int(line.split()[-1])
        )
    fates = [
        "delivered_events_total",
        "filtered_events_total",
        "queued_events",
        "dead_events_total",
        "lost_events_total",
    ]
    assert totals["read_events_total"] == sum(totals[fate] for fate in fates) == 4000
    assert text.count("\n") < 300
    assert get(f"http://127.0.0.1:{port}/healthz")[0] == 503
    agent.reload(store=[file()])
    assert get(f"http://127.0.0.1:{port}/healthz")[0] == 200


def test_the_alert_rules_parse_and_name_real_metrics(rig):
    subprocess.run(["promtool", "check", "rules", ROOT / "conf/alerts.yml"], check=True)
    used = {
        word.split("{")[0].split("[")[0]
        for word in (ROOT / "conf/alerts.yml").read_text().replace("(", " ").split()
        if word.startswith("edge_agent_")
    }
    known = rig.run("generate", "metrics").stdout
    assert len(used) > 8 and all(f"`{name}`" in known for name in used)


def test_the_page_and_its_api_need_the_token(rig):
    port = free_port()
    agent = rig.agent(http={"listen": port}).start()
    link = agent.status()["dashboard"]
    assert link in agent.run("status").stdout and get(link)[0] == 200
    for path in ("/", "/api/status", "/api/tail", "/?token=", "/api/status?token=" + "0" * 32):
        assert get(f"http://127.0.0.1:{port}{path}")[0] == 401
    assert json.loads(get(link.replace("/?", "/api/status?"))[1])["pid"] == agent.process.pid


def test_the_page_in_a_real_browser_shows_hostile_text_as_text(rig):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    markup = "<img src=x onerror=\"document.title='hacked'\">"
    collector = rig.collector(http={"listen": free_port()}).start()
    rig.agent(tail(category=markup), network(collector), host=markup).start()
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.goto(link := collector.status()["dashboard"])
        expect(page.locator("#hosts")).to_contain_text(markup)
        wait_for(lambda: append(rig.input, markup + "\n") or page.locator("#tail").inner_text().count(markup) >= 2)
        expect(page.locator("#verdict")).to_have_text("All is well")
        expect(page.locator("#pipeline .stage")).to_have_count(3)
        assert page.title() == "edge-agent" and page.locator("img").count() == 0 and not complaints
        assert all(url.startswith(link.split("?")[0]) for url in requests)


@pytest.mark.parametrize(
    ("kind", "path"),
    [("schema", "conf/schema.json"), ("reference", "docs/configuration.md"), ("metrics", "docs/metrics.md")],
)
def test_generated_files_are_current(rig, kind, path):
    assert rig.run("generate", kind).stdout == (ROOT / path).read_text(), f"run: edge-agent generate {kind} > {path}"


def test_the_schema_takes_the_examples_and_refuses_a_typo():
    import tomllib

    import jsonschema

    validator = jsonschema.Draft7Validator(json.loads((ROOT / "conf/schema.json").read_text()))
    for example in ROOT.glob("conf/**/*.toml"):
        validator.validate(tomllib.loads(example.read_text()))
    assert not validator.is_valid(
        {"store": [{"type": "multi", "stores": [{"type": "file", "path": "x", "rotate_sise": "1s"}]}]}
    )


@pytest.mark.parametrize("example", sorted(ROOT.glob("conf/topologies/*.toml")), ids=lambda path: path.stem)
def test_each_topology_delivers(rig, example):
    """Each example runs as it is, but for its addresses and directories."""
    first, second = (rig.collector(name=name).start() for name in ("first", "second"))
    node, port, text = rig.collector(name="node"), free_port(), example.read_text()
    places = {
        "logs-1.example:4545": f"localhost:{first.port}",
        "logs-2.example:4545": f"localhost:{second.port}",
        "0.0.0.0:4545": port,
        "44444": port,
    }
    for old, new in {**places, "/data/logs": node.dir / "out", "/var/": f"{rig.dir}/"}.items():
        text = text.replace(old, str(new))
    node.config.write_text(f'data_dir = "state"\n{text}')
    for directory in ("log/app", "spool/app"):
        os.makedirs(rig.dir / directory)
    node.start()
    append(rig.dir / "spool/app/dropped", "user:hello\n")
    append(rig.dir / "log/app/app.log", "user:hello\n")
    if example.stem == "console":
        socket.create_connection(("127.0.0.1", port)).sendall(b"user:hello\n")
    if example.stem == "many-categories":
        rig.agent(tail("../log/app/app.log"), network(port)).once()

    def copies():
        local = subprocess.run(["gzip", "-dcf"], input=node.stored(), capture_output=True).stdout
        return (local + first.stored() + second.stored() + node.log().encode()).count(b"user:hello")

    wait_for(lambda: copies() >= (2 if example.stem == "mirror" else 1), what=node.log)


def test_the_counters_balance_after_a_restart_and_a_reload_with_a_backlog(rig):
    agent = rig.agent(store=[file(), file("b/{seq}", min_free="1000TiB")]).start()
    append(rig.input, numbered(0, 100))
    agent.expect(numbered(0, 100))
    agent.kill()
    agent.start().reload(store=[file(), file("c/{seq}")])
    agent.expect(numbered(0, 100), under="c")
    agent.wait_for_count("queued", 0)
    events = agent.status()["events"]
    assert events["read"] == 0 and events["added"] == events["delivered"] >= 100


@pytest.mark.parametrize(
    ("heir", "fates"),
    [
        ({"type": "buffer", "name": "later", "store": file()}, {}),
        ({"type": "buffer", "name": "later", "store": file(format="thrift")}, {"added": 1, "dead": 1}),
        (file(), {"added": 3, "delivered": 3}),
    ],
    ids=["taken", "refused", "rerouted"],
)
def test_the_counters_balance_after_a_restart_with_a_backlog_in_a_buffer(rig, heir, fates):
    append(rig.input, "Thrift takes no empty event\n\nlast\n")
    agent = rig.agent(store={"type": "buffer", "name": "later", "store": network(free_port())}).start()
    agent.wait_for_count("delivered", 3)
    agent.stop()
    agent.configure(store=[heir]).start()
    wait_for(lambda: b"last" in agent.stored())
    expected = dict.fromkeys(["read", "added", "delivered", "filtered", "queued", "dead", "lost"], 0) | fates
    wait_for(lambda: agent.status()["events"] == expected, what=agent.status)
