"""Everyday edits of the stores, made while one of them has a backlog."""

import gzip
import json

import pytest
from rig import append, file, free_port, network, numbered, wait_for

LINES = numbered(0, 1000)


def multi(*stores):
    return {"type": "multi", "stores": list(stores)}


def buffer(store, **keys):
    return {"type": "buffer", "store": store, **keys}


def with_backlog(rig, stores):
    """An agent whose file has all lines, while some other store is down."""
    append(rig.input, LINES)
    agent = rig.agent(store=stores).start()
    agent.expect(LINES)
    return agent


def finish(rig, agent):
    """One more line comes last in every store."""
    append(rig.input, "end\n")
    wait_for(lambda: agent.stored().endswith(b"end\n"), what=agent.log)
    agent.wait_for_count("queued", 0)
    assert agent.stored() == LINES + b"end\n"


@pytest.mark.parametrize("stays", [True, False], ids=["both named", "the other removed"])
def test_two_names_change_at_once(rig, stays):
    far = rig.collector()
    agent = with_backlog(rig, [file(), network(far)])
    agent.reload(store=[file(name="near"), *[network(far, name="far")] * stays])
    far.start()
    finish(rig, agent)
    far.expect((LINES + b"end\n") * stays)


@pytest.mark.parametrize(
    "edited",
    [file(), multi(file(name="near")), multi({"type": "failover", "stores": [file()]}, {"type": "null"})],
    ids=["unwrapped", "named", "wrapped"],
)
def test_the_healthy_child_of_a_multi_repeats_nothing(rig, edited):
    agent = with_backlog(rig, multi(file(), network(free_port())))
    agent.reload(store=[edited])
    finish(rig, agent)


def test_a_buffer_keeps_its_backlog_when_it_gets_a_name_and_then_a_directory(rig):
    far = rig.collector()
    agent = with_backlog(rig, multi(file(), buffer(network(far))))
    agent.wait_for_count("delivered", 1000)
    for keys in ({"name": "backup"}, {"name": "backup", "dir": "elsewhere"}):
        agent.reload(store=[multi(file(), buffer(network(far), **keys))])
    far.start().expect(LINES)
    finish(rig, agent)


def test_a_buffer_that_moves_under_load_keeps_its_order(rig):
    far = rig.collector()
    append(rig.input, numbered(0, 300_000))
    agent = rig.agent(store=buffer(network(far)))
    agent.start().wait_for_count("delivered", 300_000)
    agent.stop()
    append(rig.input, numbered(300_000, 310_000))
    agent.configure(store=[buffer(network(far), dir="elsewhere")]).start()
    far.start().expect(numbered(0, 310_000))


def test_a_new_buffer_does_not_get_the_backlog_of_a_named_one_that_goes(rig):
    agent = with_backlog(rig, multi(file(), buffer(network(free_port()), name="backup")))
    agent.wait_for_count("delivered", 1000)
    agent.reload(store=[multi(buffer(file()))])
    agent.wait_for_count("dead", 1000)
    finish(rig, agent)


def test_a_buffers_directory_that_cannot_be_made_fails_only_the_reload(rig):
    agent = with_backlog(rig, file())
    agent.configure(store=[buffer(file(), dir="config.toml/below")])
    assert "cannot create" in rig.fails("reload", "--config", agent.config)
    agent.stop()
    finish(rig, agent.configure(store=[file()]).start())


def test_a_lost_directory_of_a_removed_buffer_is_reported(rig):
    agent = with_backlog(rig, [file(), buffer(network(free_port()), dir="disk/spool")])
    agent.stop()
    (agent.dir / "disk").rename(agent.dir / "unplugged")
    (agent.dir / "disk").touch()
    finish(rig, agent.configure(store=[file()]).start())
    assert "may hold a backlog" in str(agent.status()["problems"])


def test_stores_that_only_their_order_tells_apart_need_names(rig):
    tenants = [{"type": "otlp", "url": "http://127.0.0.1:1/", "headers": {"tenant": name}} for name in "ab"]
    for stores in (tenants, [multi(*map(buffer, tenants))]):
        agent = rig.agent(store=stores)
        assert "give each a `name`" in rig.fails("validate", "--config", agent.config)
    agent.configure(store=[tenants[0], tenants[1] | {"name": "b"}]).run("validate")


def test_a_file_is_finished_in_the_form_that_it_began_in(rig):
    agent = with_backlog(rig, file("out/{seq}", in_progress_suffix=".tmp"))
    agent.kill()
    forms = [{"format": "json"}, {}, {"write_category": True}, {"compression": "gzip"}]
    for form in forms:
        append(rig.input, "x\n")
        agent.configure(store=[file("out/{seq}", **form)]).once()
    assert [path.name for path in agent.files()] == [f"{number:06}" for number in range(5)]
    first, as_json, plain, labelled, packed = (path.read_bytes() for path in agent.files())
    assert (first, json.loads(as_json)["body"], plain, labelled) == (LINES, "x", b"x\n", b"default\nx\n")
    assert gzip.decompress(packed) == b"x\n"


@pytest.mark.parametrize("kind", ["multi", "failover"])
def test_a_child_that_gives_up_a_category_still_gets_its_backlog(rig, kind):
    far = rig.collector()

    def stores(category):
        children = [network(far, categories=category), {"type": "null", "categories": "*" if kind == "multi" else "x"}]
        return [file(), {"type": kind, "stores": children}]

    agent = with_backlog(rig, stores("default"))
    agent.reload(store=stores("other"))
    far.start().expect(LINES)
    append(rig.input, "not for it\n")
    agent.expect(LINES + b"not for it\n")
    agent.wait_for_count("queued", 0)
    assert far.status()["events"]["read"] == 1000


def test_a_backlog_stays_with_its_store_when_two_swap_names(rig):
    far = rig.collector()
    agent = with_backlog(rig, [file(name="a"), network(far, name="b")])
    agent.reload(store=[file(name="b"), network(far, name="a")])
    far.start()
    finish(rig, agent)
    far.expect(LINES + b"end\n")
