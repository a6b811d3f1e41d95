"""Agent to collector: nothing lost, nothing repeated."""

import random
import shutil
import signal
import time
from collections import Counter

from rig import append, file, free_port, network, numbered, tail, wait_for


def group(kind, *targets):
    return {"type": kind, "stores": [network(target) for target in targets]}


def lines_of(*nodes):
    return Counter(line for node in nodes for line in node.stored().splitlines())


def test_fifty_kills_of_either_tier_leave_the_file_byte_for_byte(rig):
    collector = rig.collector(file(rotate_size="4MiB")).start()
    agent = rig.agent(store=network(collector), spool={"max_size": "1MiB"}).start()
    writer, chance = rig.writer(rate=30_000), random.Random(1)
    for _ in range(50):
        time.sleep(chance.uniform(0.02, 0.5))
        victim = chance.choice([agent, collector])
        victim.kill()
        victim.start(wait=False)
    collector.expect(writer.close())
    assert all(path.stat().st_size <= 4 << 20 for path in collector.files())


def test_a_killed_primary_loses_nothing_and_gets_its_traffic_back(rig):
    primary, standby = rig.collector(name="primary").start(), rig.collector(name="standby").start()
    agent = rig.agent(store=group("failover", primary, standby)).start()
    writer = rig.writer(rate=30_000)
    primary.wait_for_lines(20_000)
    assert not standby.stored()
    primary.kill()
    wait_for(lambda: standby.status()["events"]["read"], timeout=6)
    primary.start()
    wait_for(lambda: primary.status()["events"]["read"], timeout=30)
    read = agent.status()["events"]["read"]
    wait_for(lambda: agent.status()["events"]["delivered"] >= read)
    standby.wait_for_count("queued", 0)
    on_standby = standby.stored()
    written = writer.close().splitlines()
    wait_for(lambda: len(lines_of(primary, standby)) == len(written))
    assert standby.stored() == on_standby
    stored = lines_of(primary, standby)
    assert set(stored) == set(written)
    assert stored.total() - len(written) < 30_000, "repeats are only what was under way"


def test_a_silent_primary_is_left_within_fifteen_seconds(rig):
    primary, standby = rig.collector(name="primary").start(), rig.collector(name="standby").start()
    agent = rig.agent(store=group("failover", primary, standby)).start()
    append(rig.input, "first\n")
    primary.expect(b"first\n")
    agent.wait_for_count("delivered", 1)
    primary.process.send_signal(signal.SIGSTOP)
    append(rig.input, "second\n")
    standby.wait_for_count("read", 1, timeout=15)
    standby.expect(b"second\n")


def test_a_full_primary_is_left(rig):
    primary = rig.collector(network(free_port()), name="primary", spool={"max_size": "64KiB"}).start()
    standby = rig.collector(name="standby").start()
    agent = rig.agent(store=group("failover", primary, standby)).start()
    rig.writer(rate=30_000)
    standby.wait_for_lines(1)
    assert "spool is full" in agent.log()


def test_round_robin_shares_the_load_when_large_and_small_frames_take_turns(rig):
    first, second = rig.collector(name="first").start(), rig.collector(name="second").start()
    agent = rig.agent(store=group("round_robin", first, second)).start()
    for start in range(0, 4000, 100):
        for lines in [(start, start + 99), (start + 99, start + 100)]:
            append(rig.input, numbered(*lines))
            agent.wait_for_count("read", lines[1])
    wait_for(lambda: lines_of(first, second).total() == 4000)
    assert 0.3 < len(first.stored()) / len(second.stored()) < 3


def test_nested_round_robins_use_every_store(rig):
    pairs = [{"type": "round_robin", "stores": [file(f"out/{name}") for name in pair]} for pair in ("ab", "cd")]
    agent = rig.agent(store={"type": "round_robin", "stores": pairs}).start()
    for count in range(1, 41):
        append(rig.input, "x\n")
        agent.wait_for_count("delivered", count)
    assert [path.name for path in agent.files()] == list("abcd")


def test_round_robin_survives_kills_of_the_agent(rig):
    first, second = rig.collector(name="first").start(), rig.collector(name="second").start()
    agent = rig.agent(store=group("round_robin", first, second)).start()
    writer = rig.writer()
    for _ in range(8):
        time.sleep(0.3)
        agent.kill()
        agent.start()
    written = Counter(writer.close().splitlines())
    wait_for(lambda: len(lines_of(first, second)) == len(written))
    assert lines_of(first, second) == written
    assert first.stored() and second.stored()


def test_frames_whose_acknowledgements_were_lost_are_stored_once(rig):
    collector = rig.collector().start()
    proxy = rig.proxy(collector)
    agent = rig.agent(store=network(proxy)).start()
    append(rig.input, numbered(0, 10))
    collector.expect(numbered(0, 10))
    proxy.swallow_replies = True
    append(rig.input, numbered(10, 20))
    collector.expect(numbered(0, 20))
    for node in (agent, collector):
        node.kill()
    proxy.swallow_replies = False
    for node in (collector, agent):
        node.start()
    append(rig.input, numbered(20, 30))
    collector.expect(numbered(0, 30))


def test_an_older_frame_that_arrives_after_a_newer_one_is_stored(rig):
    collector = rig.collector().start()
    proxy = rig.proxy(collector)
    agent = rig.agent(store=group("round_robin", proxy, collector)).start()
    append(rig.input, numbered(0, 1))
    collector.expect(numbered(0, 1))
    time.sleep(0.5)
    proxy.swallow_requests = True
    for number in range(1, 7):
        append(rig.input, numbered(number, number + 1))
        agent.wait_for_count("read", number + 1)
    assert len(collector.wait_for_lines(2)) < 7
    proxy.close()
    assert sorted(collector.wait_for_lines(7)) == numbered(0, 7).splitlines()


def test_a_restored_or_wiped_data_directory_reuses_no_id(rig):
    collector = rig.collector().start()
    agent = rig.agent(tail("../*.log"), network(collector))
    append(rig.input, "shared\n")
    agent.once()
    shutil.copytree(agent.dir / "state", rig.dir / "backup")
    rig.input.unlink()
    for text, state in [("original\n", None), ("restored\n", "backup"), ("wiped\n", "")]:
        if state is not None:
            shutil.rmtree(agent.dir / "state")
        if state:
            shutil.copytree(rig.dir / state, agent.dir / "state")
        rig.input.write_text(text)
        agent.once()
    collector.expect(b"shared\noriginal\nrestored\nwiped\n")


def test_two_branches_that_meet_at_one_collector_are_both_stored(rig):
    collector = rig.collector().start()
    append(rig.input, "twice\n")
    rig.agent(store=group("multi", collector, collector)).once()
    collector.expect(b"twice\ntwice\n")


def test_crashes_inside_multi_do_not_repeat_into_children_that_succeeded(rig):
    near, far = rig.collector(name="near").start(), rig.collector(name="far")
    agent = rig.agent(store={"type": "multi", "stores": [file(), network(near), network(far)]})
    for turn in range(1, 4):
        agent.start()
        append(rig.input, numbered(turn * 100 - 100, turn * 100))
        for node in (agent, near):
            node.expect(numbered(0, turn * 100))
        agent.kill()
    far.start()
    agent.once()
    for node in (agent, near, far):
        node.expect(numbered(0, 300))


def test_a_backlog_waits_in_a_full_spool_and_follows_a_corrected_address(rig):
    collector = rig.collector().start()
    append(rig.input, numbered(0, 300_000))
    agent = rig.agent(store=network(free_port()), spool={"max_size": "100KiB"}).start()
    agent.wait_for_log("is at its limit")
    began = time.monotonic()
    agent.stop()
    assert time.monotonic() - began < 5
    agent.configure(store=[network(collector)]).once()
    collector.expect(numbered(0, 300_000))


def test_it_stops_in_time_when_the_collector_hangs(rig):
    collector = rig.collector().start()
    agent = rig.agent(store=network(collector)).start()
    writer = rig.writer()
    collector.wait_for_lines(1)
    collector.process.send_signal(signal.SIGSTOP)
    time.sleep(0.5)
    agent.stop()
    collector.process.send_signal(signal.SIGCONT)
    written = writer.close()
    agent.once()
    collector.expect(written)


def test_a_dead_store_does_not_delay_another(rig):
    append(rig.input, numbered(0, 200_000))
    agent = rig.agent(store=[file(), network(free_port())]).start()
    agent.expect(numbered(0, 200_000))


def test_a_relay_keeps_the_first_agents_name(rig):
    last = rig.collector(file(format="json"), name="last").start()
    relay = rig.collector(network(last), name="relay").start()
    append(rig.input, "x\n")
    rig.agent(tail(category="web", headers={"zone": "a"}), network(relay), name="web-1", host="origin").once()
    last.wait_for_lines(1)
    [event] = last.events()
    assert (event["category"], event["body"]) == ("web", "x")
    assert event["headers"] == {"host": "origin", "zone": "a", "file": f"{rig.dir}/web-1/../in.log", "agent": "web-1"}


def test_a_flood_that_packs_into_small_frames(rig):
    collector, lines = rig.collector().start(), b"the same line, again and again\n" * 3_000_000
    append(rig.input, lines)
    rig.agent(store=network(collector)).once()
    collector.expect(lines)
