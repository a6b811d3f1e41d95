"""The bundled plugins, and plugins that misbehave."""

import json
import time

import pytest
from rig import ROOT, append, file, network, numbered, tail, wait_for

ACCESS = '203.0.113.7 - - [01/Jul/2026:10:00:00 +0000] "GET /a HTTP/1.1" {} 5 "-" "curl"\n'
BUNDLED = {
    "access-log": (
        ["drop_status=[200]", "mask_ip=true"],
        ACCESS.format(200) + ACCESS.format(404),
        ACCESS.format(404).replace(".7 ", ".0 "),
    ),
    "redact": ([], "a@example.org paid with 4111 1111 1111 1111\n", "[REDACTED] paid with [REDACTED]\n"),
    "json": (["drop={level='debug'}", "remove=['key']"], '{"level":"debug"}\n{"key":1,"a":2}\n', '{"a":2}\n'),
    "sample": (["one_in=2"], "a\nb\nc", "a\nc\n"),
    "json-bucket": (["field=id"], "{}\n", "0\t{}\n"),
}


def wasm(plugin, **keys):
    return {"type": "wasm", "plugin": plugin, **keys}


def letters(node):
    return [json.loads(line) for line in node.run("spool", "dead-letters", "--json").stdout.splitlines()]


@pytest.mark.parametrize("name", BUNDLED)
def test_each_bundled_plugin_works_as_embedded_and_as_rebuilt(rig, name):
    settings, given, expected = BUNDLED[name]
    rebuilt = ROOT / f"target/plugins/wasm32-unknown-unknown/release/{name.replace('-', '_')}.wasm"
    for plugin in (name, rebuilt):
        result = rig.run("plugin", "run", plugin, *(f"--set={setting}" for setting in settings), input=given)
        assert result.stdout == expected and "ns per event" in result.stderr


def test_interceptors_run_on_the_collector_and_route_by_field(rig):
    lift = wasm("json", config={"category": "app", "headers": {"agent": "forged", "user": "user.id"}})
    collector = rig.collector(file("out/{category}/log", format="json"), central={"interceptors": [lift]}).start()
    append(rig.input, '{"app":"shop","forged":"x","user":{"id":7}}\nplain\n')
    rig.agent(tail(interceptors=[{"type": "uuid"}]), network(collector)).once()
    collector.wait_for_lines(2)
    [event] = collector.events("out/shop")
    assert (event["headers"]["agent"], event["headers"]["user"], len(event["headers"]["id"])) == ("agent", "7", 36)
    assert collector.events("out/default")[0]["body"] == "plain"


@pytest.mark.parametrize(
    ("deed", "reason"),
    [
        ("trap", "crashed"),
        ("loop", "`timeout`"),
        ("grow", "`max_memory`"),
        ("recurse", "stack"),
        ("offsets", "malformed"),
        ("origins", "malformed"),
        ("changes", "malformed"),
        ("failures", "malformed"),
        ("huge", "broke the plugin interface"),
    ],
)
def test_the_event_at_fault_becomes_a_dead_letter_and_the_rest_go_on(rig, built, deed, reason):
    append(rig.input, numbered(0, 500) + deed.encode() + b"\n" + numbered(500, 1000))
    agent = rig.agent(tail(interceptors=[wasm(built("unruly"))]))
    assert "dead letters 1" in agent.once().stdout
    assert agent.stored() == numbered(0, 1000).upper()
    [letter] = letters(agent)
    assert letter["body"] == deed and reason in letter["headers"]["dead.reason"]


@pytest.mark.parametrize(("policy", "expected"), [("drop", b"A\nB\n"), ("pass", b"A\ntrap\nB\n")])
def test_on_error(rig, built, policy, expected):
    append(rig.input, "a\ntrap\nb\n")
    agent = rig.agent(tail(interceptors=[wasm(built("unruly"), on_error=policy)]))
    agent.once()
    assert (agent.stored(), letters(agent)) == (expected, [])


def test_a_plugin_that_leaks_gets_a_fresh_instance_and_blames_no_event(rig, built):
    append(rig.input, "leak\n" * 200)
    agent = rig.agent(tail(interceptors=[wasm(built("unruly"), max_memory="16MiB")]))
    agent.once()
    assert agent.stored() == b"LEAK\n" * 200


def test_a_plugin_that_fails_on_everything_costs_little_and_harms_no_other_source(rig, built):
    append(rig.input, "trap\n" * 200_000)
    append(rig.dir / "loops.log", "loop\n" * 1000)
    unruly = [wasm(built("unruly"), timeout="100ms")]
    agent = rig.agent(
        [tail(interceptors=unruly), tail("../loops.log", interceptors=unruly), tail("../good.log")]
    ).start()
    append(rig.dir / "good.log", "fine\n")
    agent.expect(b"fine\n", timeout=6)
    wait_for(lambda: agent.status()["dead_letters"] == 201_000)
    assert agent.log().count("\n") < 40
    append(rig.input, "trap\n" * 100 + "mended\n" * 3)
    agent.expect(b"fine\n" + b"MENDED\n" * 3)


def test_a_plugins_messages_and_counters_are_bounded_and_inert(rig, built):
    result = rig.run("plugin", "run", built("unruly"), input="chatter\n")
    assert result.stdout == "CHATTER\n" and result.stderr.count("\n") < 60 and "\x1b" not in result.stderr


@pytest.mark.parametrize("running", [True, False])
def test_a_replay_re_enters_at_the_stage_that_failed(rig, built, running):
    before, after = (
        {"type": "replace", "pattern": pattern, "with": text} for pattern, text in [("^x", "t"), ("$", "!")]
    )
    append(rig.input, "a\nxrap\n")
    agent = rig.agent(tail(interceptors=[before, wasm(built("unruly")), after]))
    agent.once()
    assert "interceptor 2" in agent.run("spool", "dead-letters").stdout
    if running:
        agent.start()
    assert "1 of them failed again" in agent.run("spool", "replay").stdout
    mended = {"type": "replace", "pattern": "rap", "with": "ame"}
    agent.configure(source=[tail(interceptors=[{**before, "pattern": "^t", "with": "again"}, mended, after])])
    if running:
        agent.wait_for_count("queued", 0)
        agent.reload()
    else:
        assert "undelivered" not in agent.once().stdout
    assert "Replayed 1 dead letters; 0" in agent.run("spool", "replay").stdout
    assert "Replayed 0" in agent.run("spool", "replay").stdout
    if not running:
        agent.once()
    agent.expect(b"A!\ntame!\n")


def test_full_dead_letters_hold_up_only_the_source_at_fault(rig):
    noise = rig.dir / "noise.log"
    sources = [tail("../noise.log", category="unrouted"), tail(category="web")]
    agent = rig.agent(sources, file(categories=["web"]), spool={"max_dead_letters": "16KiB"}).start()
    writer = rig.writer(noise)
    wait_for(lambda: "dead letters" in str([source["paused"] for source in agent.status()["sources"]]))
    written = writer.close().count(b"\n")
    append(rig.input, "fine\n")
    agent.expect(b"fine\n")
    assert "no store takes this category" in agent.run("spool", "dead-letters").stdout
    wait_for(lambda: agent.run("spool", "dead-letters", "--purge") and agent.status()["events"]["dead"] == written)


def test_a_bucket_past_the_end_is_a_dead_letter(rig, built):
    append(rig.input, "1\n3\n2\nword\n0\n")
    agent = rig.agent(
        store={
            "type": "bucket",
            "buckets": 2,
            "by": {"plugin": built("unruly-bucketer")},
            "store": file("out/{bucket}"),
        }
    )
    agent.once()
    assert {path.name: path.read_text() for path in agent.files()} == {"0": "0\n", "1": "1\n", "2": "2\n"}
    assert sorted(letter["body"] for letter in letters(agent)) == ["3", "word"]


def test_what_cannot_run_is_refused_at_load_with_the_fix(rig):
    sample = (ROOT / "plugins/dist/sample.wasm").read_bytes()
    for contents, advice in [
        (b"text", "not WebAssembly"),
        (b"\0asm\1\0\0\0", "core module"),
        (sample.replace(b"process", b"proceed"), "neither the `interceptor` nor the `bucketer`"),
        (sample.replace(b"@0.1.0", b"@0.9.0"), "version 0.9.0"),
        ((ROOT / "plugins/dist/json-bucket.wasm").read_bytes(), "it is a bucketer"),
    ]:
        (rig.dir / "p.wasm").write_bytes(contents)
        agent = rig.agent(tail(interceptors=[wasm("../p.wasm")]))
        assert advice in rig.fails("validate", "--config", agent.config)


@pytest.mark.parametrize("harm", ["flip", "swap"])
def test_a_damaged_or_foreign_cache_is_rebuilt(rig, harm):
    agent = rig.agent(tail(interceptors=[wasm("redact")]))
    agent.once()
    [cached] = (agent.dir / "state/plugins").iterdir()
    other = rig.agent(tail(interceptors=[wasm("json")]), name="other")
    other.once()
    contents = bytearray(
        next((other.dir / "state/plugins").iterdir()).read_bytes() if harm == "swap" else cached.read_bytes()
    )
    contents[len(contents) // 3] ^= harm == "flip"
    cached.write_bytes(contents)
    append(rig.input, "a@example.org\n")
    assert "compiling the plugin again" in agent.once().stderr
    assert agent.stored() == b"[REDACTED]\n"
    began = time.time()
    assert agent.once().stderr == "" and all(path.stat().st_mtime < began for path in cached.parent.iterdir())


def test_letters_that_fail_again_can_be_seen_with_the_agent_stopped(rig, built):
    append(rig.input, "a\ntrap\n")
    agent = rig.agent(tail(interceptors=[wasm(built("unruly"))]))
    agent.once()
    assert "1 of them failed again" in agent.run("spool", "replay").stdout
    assert [letter["body"] for letter in letters(agent)] == ["trap"]
    agent.once()
    assert len(letters(agent)) == 1


@pytest.mark.parametrize("interceptor", [wasm("redact"), {"type": "set", "headers": {"to": "-"}, "when": "^"}])
@pytest.mark.parametrize("whose", ["source", "event"])
def test_a_header_that_is_replaced_reaches_no_disk(rig, interceptor, whose):
    append(rig.input, "to a-example.org\n")
    given = [{"type": "set", "headers": {"to": "a@example.org"}, "when": "^" if whose == "event" else "never"}]
    source = tail(headers={"to": "a@example.org"} if whose == "source" else {}, interceptors=[*given, interceptor])
    agent = rig.agent(source, file(format="json")).start()
    agent.wait_for_lines(1)
    assert agent.events()[0]["headers"]["to"] in ("[REDACTED]", "-")
    assert b"a-example.org" in agent.stored("state/spool") and b"a@example.org" not in agent.stored("state/spool")
