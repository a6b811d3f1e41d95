"""What one source does to another when the configuration changes, above all across included files."""

import os
import time

import pytest
from rig import Node, append, file, inline, numbered, tail, wait_for

BY_CATEGORY = file("out/{category}")


def stored(agent):
    return {path.name: path.read_text() for path in agent.files()}


def write_fragment(agent, name, source):
    (agent.dir / "conf.d").mkdir(exist_ok=True)
    (agent.dir / "conf.d" / name).write_text(f"source = [{inline(source)}]")


def test_sources_on_one_file_come_and_go_and_each_keeps_its_position(rig):
    agent = rig.agent(store=BY_CATEGORY)
    for turn, categories in enumerate(["a", "ab", "ab", "ba", "a", "a", "ab"]):
        append(rig.input, f"{turn}\n")
        agent.configure(source=[tail(category=name) for name in categories]).once()
    assert stored(agent) == dict.fromkeys("ab", "0\n1\n2\n3\n4\n5\n6\n")


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        (["a", "bc", "bc"], {"a": "0", "b": "12", "c": "12"}),
        (["ab", "cd", "cd"], {"a": "0", "b": "0", "c": "12", "d": "12"}),
        (["ab", "b", "c"], {"a": "0", "b": "01", "c": "2"}),
        (["ab", "a", "c"], {"a": "01", "b": "0", "c": "2"}),
    ],
)
def test_renamed_sources_go_on_from_the_latest_positions(rig, turns, expected):
    agent = rig.agent(store=file("out/{category}", newline="never"))
    for turn, categories in enumerate(turns):
        append(rig.input, f"{turn}\n")
        agent.configure(source=[tail(category=name) for name in categories]).once()
    assert stored(agent) == expected


def test_a_skipped_fragment_keeps_its_positions_and_fails_a_single_run(rig):
    agent, log, source = rig.agent(include=["conf.d/*"]), rig.dir / "b.log", tail("../../b.log*")
    write_fragment(agent, "b", source)
    append(log, "1\n")
    agent.once()
    log.rename(f"{log}.1")
    write_fragment(agent, "b", source | {"typo": 1})
    assert "were skipped" in rig.fails("--once", "--config", agent.config)
    write_fragment(agent, "b", source)
    append(log, "2\n")
    agent.once()
    assert agent.stored() == b"1\n2\n"


def test_one_fragment_does_not_restart_the_command_of_another(rig):
    agent = Node(rig, "agent", {"include": ["conf.d/*"], "store": [file()]}).start()
    time.sleep(1)
    for count, name in enumerate("cba", 1):
        write_fragment(agent, name, {"type": "exec", "command": f"echo {name}; sleep 100"})
        agent.reload()
        agent.expect(b"c\nb\na\n"[: 2 * count])


def test_a_fragment_cannot_take_the_collectors_name(rig):
    collector = rig.collector(include=["conf.d/*"])
    write_fragment(collector, "a", tail(name="central"))
    collector.start()
    wait_for(lambda: "is taken" in str(collector.status()["problems"]))


def test_renamed_twins_know_their_positions_by_their_categories(rig):
    append(rig.input, numbered(0, 2000))
    sources = [tail(name="a", category="fast"), tail(name="b", category="slow", rate_limit=20)]
    agent = rig.agent(sources, file("{category}/log")).start()
    agent.expect(numbered(0, 2000), under="fast")
    agent.wait_for_lines(1, under="slow")
    agent.reload(source=[tail(name="z", category="fast"), tail(name="y", category="slow")])
    append(rig.input, numbered(2000, 2010))
    for category in ("slow", "fast"):
        agent.expect(numbered(0, 2010), under=category)


def test_both_halves_of_a_split_source_finish_a_deleted_file(rig):
    append(rig.input, numbered(0, 2000))
    agent = rig.agent(tail(category="a", rate_limit=20), file("{category}/log")).start()
    agent.wait_for_lines(1, under="a")
    rig.input.unlink()
    agent.reload(source=[tail(category="p"), tail(category="q")])
    for category in "pq":
        wait_for(lambda under=category: agent.stored("a") + agent.stored(under) == numbered(0, 2000), what=agent.log)


def test_commands_of_one_program_run_on_when_they_are_reordered_or_one_goes(rig):
    a, b = ({"type": "exec", "command": f"echo {name}; sleep 100"} for name in "ab")
    agent = rig.agent(a).start()
    agent.expect(b"a\n")
    for sources in ([b, a], [a, b], [b], [b, tail()]):
        agent.reload(source=sources)
        agent.expect(b"a\nb\n")
    append(rig.input, "end\n")
    agent.expect(b"a\nb\nend\n")


def test_a_file_is_known_through_a_link_and_in_a_moved_directory(rig):
    agent, real = rig.agent(), rig.dir / "real"
    real.mkdir()
    (rig.dir / "link").symlink_to("real")
    for turn, folder in enumerate(["real", "link", "real", "link", "moved"]):
        if folder == "moved":
            real = real.rename(rig.dir / folder)
        append(real / "app.log", numbered(2 * turn, 2 * turn + 1))
        if turn == 2:
            (real / "app.log").rename(real / "app.log.1")
        append(real / "app.log", numbered(2 * turn + 1, 2 * turn + 2))
        agent.configure(source=[tail(f"../{folder}/*.log")]).once()
    assert agent.stored() == numbered(0, 10)


def test_a_pending_record_follows_its_file_to_another_path(rig):
    (rig.dir / "link.log").symlink_to("in.log")
    keys = {"multiline": {"start": "^a"}}
    agent = rig.agent(tail(**keys)).start()
    append(rig.input, "a1\na2\n")
    wait_for(lambda: agent.status()["events"]["read"])
    agent.reload(source=[tail("../link.log", **keys)])
    agent.expect(b"a1\na2\n")


@pytest.mark.parametrize("others", [[], [tail()]], ids=["dropped", "moved"])
def test_excluding_a_file_does_not_repeat_its_rotations(rig, others):
    agent = rig.agent(tail("../in.log*"))
    append(rig.dir / "in.log.1", numbered(0, 10))
    append(rig.input, numbered(10, 20))
    agent.once()
    for _ in range(2):
        agent.configure(source=[tail("../in.log*", exclude="in.log"), *others]).once()
    assert agent.stored() == numbered(0, 20)


def test_a_wider_glob_reads_the_rotations_that_were_not_read(rig):
    agent = rig.agent()
    append(rig.dir / "in.log.2", "history\n")
    os.utime(rig.dir / "in.log.2", (time.time() - 1000,) * 2)
    for text in ("first\n", "second\n"):
        if rig.input.exists():
            rig.input.rename(rig.dir / "in.log.1")
        append(rig.input, text)
        agent.once()
    agent.configure(source=[tail("../in.log*")]).once()
    assert agent.stored() == b"first\nsecond\nhistory\n"


def test_a_source_that_was_away_reads_what_came_and_rotated_meanwhile(rig):
    both = [tail("../*.log", category=name) for name in "ab"]
    agent = rig.agent(both, BY_CATEGORY)
    agent.once()
    append(rig.dir / "in.log.1", "rotated\n")
    append(rig.input, "live\n")
    time.sleep(0.05)
    for sources in (both[:1], both):
        agent.configure(source=sources).once()
    assert stored(agent) == dict.fromkeys("ab", "rotated\nlive\n")


def test_a_file_that_came_and_rotated_during_a_stop_is_read_by_a_renamed_source(rig):
    agent = rig.agent(tail("../*.log", category="a"))
    agent.once()
    append(rig.dir / "in.log.1", "rotated\n")
    append(rig.input, "live\n")
    agent.configure(source=[tail("../*.log", category="b")]).once()
    assert agent.stored() == b"rotated\nlive\n"
