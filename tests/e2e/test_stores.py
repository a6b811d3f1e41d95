"""What the stores write, through crashes and interference."""

import datetime
import json
import os
import re
import subprocess
import time
from collections import Counter
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from rig import append, file, free_port, kill_often, network, numbered, tail, wait_for

BY_LINE = [{"type": "extract", "pattern": r"^(?<name>.*?)\|"}, {"type": "set", "category": "{header.name}"}]


def names(node):
    return [str(path.relative_to(node.dir / "out")) for path in node.files()]


def test_rotation_by_count_and_size(rig):
    append(rig.input, numbered(0, 25))
    agent = rig.agent(
        store=[file("out/count_{seq:2}", rotate_events=10), file("out/size.log", rotate_size=61 * 12 - 1)]
    )
    agent.once()
    counts = {path.name: path.read_bytes().count(b"\n") for path in agent.files()}
    assert counts == {
        "count_00": 10,
        "count_01": 10,
        "count_02": 5,
        "size.log": 11,
        "size_000001.log": 11,
        "size_000002.log": 3,
    }
    assert agent.stored() == numbered(0, 25) * 2


@pytest.mark.parametrize("key", ["rotate_every", "close_idle"])
def test_a_finished_file_gets_its_name_and_is_never_reopened(rig, key):
    store = file(
        "out/log_{seq}", in_progress_prefix="_", in_progress_suffix=".tmp", symlink="out/current", **{key: "2s"}
    )
    agent = rig.agent(store=store).start()
    link = agent.dir / "out/current"
    for seq in range(2):
        # Just after the clock's turn, so that the working name lasts long enough to be seen.
        time.sleep(2 - time.time() % 2)
        append(rig.input, f"{seq}\n")
        wait_for(lambda seq=seq: f"_log_00000{seq}.tmp" in names(agent))
        wait_for(lambda seq=seq: link.is_symlink() and os.readlink(link) == f"log_00000{seq}", timeout=8)
        (agent.dir / "out/log_000000").unlink(missing_ok=True)
    assert (names(agent), agent.stored()) == (["log_000001"], b"1\n")


def test_the_time_in_a_path_is_the_events_or_the_arrivals(rig):
    append(rig.input, "2026-10-25T00:59:00Z a\n2026-10-25T01:14:00Z b\n")
    stores = [
        file("out/%F_%H%M%z", timezone="Europe/Paris", round="10m"),
        file("arrived/%Y", path_time="arrival", timezone="Asia/Tokyo"),
    ]
    agent = rig.agent(tail(interceptors=[{"type": "timestamp"}]), stores)
    agent.once()
    assert names(agent) == ["2026-10-25_0210+0100", "2026-10-25_0250+0200"]
    assert [path.name for path in agent.files("arrived")] == [str(datetime.datetime.now(ZoneInfo("Asia/Tokyo")).year)]


@pytest.mark.parametrize("tool", ["gzip", "zstd"])
def test_compressed_files_are_whole_for_the_standard_tools_after_kills(rig, tool):
    agent = rig.agent(store=file("out/{seq}.z", compression=tool, rotate_size="1MiB", in_progress_suffix=".tmp"))
    written = kill_often(rig, agent)
    assert not any(name.endswith(".tmp") for name in names(agent))
    assert subprocess.run([tool, "-dc", *agent.files()], capture_output=True, check=True).stdout == written


def test_many_files_formats_and_buckets_are_exact_after_kills(rig):
    by_digits = [{"type": "extract", "pattern": r"(?<n>\d\d) "}, {"type": "set", "category": "{header.n}"}]
    buckets = {
        "type": "bucket",
        "buckets": 5,
        "by": "random",
        "store": file("buckets/{bucket}_{seq}", rotate_events=3000),
    }
    buffered = {"type": "buffer", "store": file("buffered/log")}
    agent = rig.agent(tail(interceptors=by_digits), [file("out/{category}/{seq}", format="json"), buckets, buffered])
    written = kill_often(rig, agent)
    assert sorted(event["body"].encode() for event in agent.events()) == written.splitlines()
    assert sorted(agent.stored("buckets").splitlines()) == written.splitlines()
    assert agent.stored("buffered") == written


@pytest.mark.parametrize("meddling", ["nothing", "zeros", "moved", "foreign"])
def test_a_write_that_was_cut_off_is_completed(rig, meddling):
    """The kernel's limit on a file's size stops the write in the middle of a line."""
    append(rig.input, numbered(0, 10))
    agent = rig.agent(store=[file(), network(free_port())], spool={"max_size": "64KiB"}).start()
    agent.expect(numbered(0, 10))
    subprocess.run(["prlimit", "--pid", str(agent.process.pid), "--fsize=100000"], check=True)
    append(rig.input, numbered(10, 2000))
    [path] = agent.files()
    wait_for(lambda: path.stat().st_size == 100_000)
    agent.process.kill()
    agent.process.wait()
    if meddling == "zeros":
        os.truncate(path, 50_000)
        os.truncate(path, 110_000)
    elif meddling == "moved":
        path.rename(path.with_name("-moved"))
    elif meddling == "foreign":
        append(path, "foreign\n")
    agent.once("--deadline", "6s", check=False)
    cut = 100_000 - 100_000 % 61
    kept = numbered(0, 2000)[:100_000] + {"foreign": b"foreign\n"}.get(meddling, b"") + numbered(0, 2000)[cut:]
    assert agent.stored() == (kept if meddling in ("moved", "foreign") else numbered(0, 2000))


@pytest.mark.parametrize("path", ["out/{seq}", "out/plain"])
def test_files_that_are_moved_or_deleted_while_open(rig, path):
    agent, away = rig.agent(store=file(path)).start(), rig.dir / "agent/away"
    away.mkdir()
    writer = rig.writer()
    for turn in range(10):
        time.sleep(0.1)
        wait_for(agent.files)[-1].rename(away / str(turn))
    written = writer.close()
    wait_for(lambda: agent.stored("away") + agent.stored() == written)
    for stored in agent.files():
        stored.unlink()
    append(rig.input, "after\n")
    agent.expect(b"after\n")


def test_two_collectors_share_a_destination(rig):
    store = file(f"{rig.dir}/first/out/{{seq}}", rotate_events=500)
    first, second = (rig.collector(store, name=name).start() for name in ("first", "second"))
    rig.agent(store={"type": "round_robin", "stores": [network(first), network(second)]}).start()
    writer = rig.writer()
    time.sleep(2)
    written = writer.close().splitlines()
    assert sorted(first.wait_for_lines(len(written))) == written


def test_text_and_json_details(rig):
    append(rig.input, b'abc\n\xff"\nlonger one\n')
    stores = [
        file("bare/log", newline="never"),
        file("chunks/log", chunk_size=8),
        file("named/log", write_category=True),
        file(format="json"),
    ]
    agent = rig.agent(tail(category="c"), stores)
    agent.once()
    assert agent.stored("bare") == b'abc\xff"longer one'
    assert agent.stored("chunks") == b'abc\n\xff"\n\0longer one\n'
    assert agent.stored("named").startswith(b"c\nabc\nc\n")
    assert [event.get("body") or event["body_base64"] for event in agent.events()] == ["abc", "/yI=", "longer one"]


def test_scribes_meta_line_and_statistics(rig):
    append(rig.input, "a\nb\nc\n")
    agent = rig.agent(store=file("out/log_{seq:5}", rotate_events=2, write_meta=True, write_stats=True))
    agent.once()
    first, out = (agent.dir / "out/log_00000").read_text(), agent.dir / "out"
    assert first == f"a\nb\nscribe_meta<new_logfile>: {out}/log_00001\n"
    assert re.fullmatch(
        rf"[-\d]{{13}}:\d\d wrote <{len(first)}> bytes in <2> events to file <{out}/log_00000>\n",
        (out / "scribe_stats").read_text(),
    )


@pytest.mark.skipif("HADOOP_JARS" not in os.environ, reason="tests/run installs Hadoop's and Thrift's readers")
def test_the_binary_formats_with_their_own_readers(rig):
    def read(*paths):
        command = ["java", "-cp", os.environ["HADOOP_JARS"] + "/*", Path(__file__).parent / "readers/Read.java", *paths]
        return subprocess.run(command, capture_output=True, check=True).stdout

    variants = {"a": {}, "b": {"sequence_value": "text"}, "c": {"compression": "gzip"}}
    stores = [file(f"{name}/{{seq}}", format="sequence", **keys) for name, keys in variants.items()]
    agent = rig.agent(store=[*stores, file("out/{seq}.thrift", format="thrift")])
    append(rig.input, numbered(0, 17_000, width=1000))
    written = numbered(0, 17_000, width=1000) + kill_often(rig, agent, times=5)
    assert read(*agent.files()) == written
    stamped = [
        line.split(b" ", 1) for line in read(*(path for name in variants for path in agent.files(name))).splitlines()
    ]
    assert [body for _, body in stamped] == written.splitlines() * 3
    assert abs(int(stamped[0][0]) / 1000 - time.time()) < 600


def test_what_thrift_cannot_hold_is_a_dead_letter(rig):
    append(rig.input, "a\n\n" + "x" * 20 + "\n")
    agent = rig.agent(store=file(format="thrift", chunk_size=16))
    assert "read 3, delivered 1, filtered 0, dead letters 2" in agent.once().stdout
    assert agent.stored() == b"\1\0\0\0a"


@pytest.mark.parametrize("limit", [{"keep_for": "1s"}, {"keep_size": 61 * 5}])
def test_retention_deletes_only_this_stores_finished_files(rig, limit):
    agent = rig.agent(store=file(rotate_events=10, **limit))
    (agent.dir / "out").mkdir()
    (agent.dir / "out/000000.log").write_text("not ours\n")
    append(rig.input, numbered(0, 35))
    agent.start()
    wait_for(lambda: names(agent) == ["000000.log", "000004.log"])


def test_min_free_holds_events_back_until_there_is_room(rig):
    append(rig.input, "x\n")
    agent = rig.agent(store=file(min_free="1000TiB")).start()
    agent.wait_for_log("min_free")
    wait_for(lambda: agent.status()["events"]["queued"] == 1, 10, agent.status)
    assert agent.stored() == b""
    agent.reload(store=[file()])
    agent.expect(b"x\n")


def test_buckets_by_key_with_a_store_each(rig):
    collector = rig.collector().start()
    append(rig.input, "4;even\n7;odd;more\nno key\n;empty\n")
    stores = [file("out/none"), network(collector), network(collector)]
    agent = rig.agent(
        store={
            "type": "bucket",
            "buckets": 2,
            "by": "key_modulo",
            "delimiter": ";",
            "remove_key": True,
            "stores": stores,
        }
    )
    agent.once()
    assert (agent.stored(), sorted(collector.wait_for_lines(2))) == (b"no key\nempty\n", [b"even", b"odd;more"])


def test_a_json_field_picks_the_bucket(rig):
    append(rig.input, "".join(json.dumps({"user": number % 50, "n": number}) + "\n" for number in range(1000)))
    by = {"plugin": "json-bucket", "config": {"field": "user"}}
    agent = rig.agent(store={"type": "bucket", "buckets": 4, "by": by, "store": file("out/{bucket}/log")})
    agent.once()
    users = [{event["user"] for event in agent.events(f"out/{bucket}")} for bucket in range(1, 5)]
    assert all(users) and sum(map(len, users)) == 50 and len(agent.events()) == 1000


def test_failover_by_category_and_to_a_file_and_back(rig):
    append(rig.input, "noise|1\nweb|2\n")
    stores = [{"type": "null", "categories": ["noise"]}, file("primary/log"), file("out/log")]
    agent = rig.agent(tail(interceptors=BY_LINE), {"type": "failover", "max_backoff": "200ms", "stores": stores})
    (agent.dir / "primary").write_text("in the way")
    agent.start().expect(b"web|2\n")
    (agent.dir / "primary").unlink()
    wait_for(lambda: append(rig.input, "web|3\n") or time.sleep(0.3) or agent.stored("primary"))
    assert b"web|2" not in agent.stored("primary")


def test_multi_any_gives_up_and_counts_the_copies_of_a_dead_child(rig):
    append(rig.input, numbered(0, 100))
    agent = rig.agent(store={"type": "multi", "success": "any", "stores": [file(), network(free_port())]})
    assert "lost 100" in agent.once().stdout
    assert agent.stored() == numbered(0, 100)


def test_a_dead_backup_behind_a_buffer_holds_up_nothing_and_catches_up(rig):
    backup = rig.collector()
    append(rig.input, numbered(0, 300_000))
    stores = [file(), {"type": "buffer", "store": network(backup)}]
    agent = rig.agent(store={"type": "multi", "stores": stores}, spool={"max_size": "256KiB"}).start()
    agent.expect(numbered(0, 300_000))
    agent.kill()
    backup.start()
    agent.once()
    backup.expect(numbered(0, 300_000))


def test_a_removed_buffers_backlog_reaches_the_new_store(rig):
    append(rig.input, numbered(0, 1000))
    agent = rig.agent(store={"type": "buffer", "store": network(free_port())})
    assert "undelivered 1000" in agent.once("--deadline", "6s", check=False).stdout
    agent.configure(store=[file()]).once()
    agent.once()
    assert agent.stored() == numbered(0, 1000)
    assert not [path for path in (agent.dir / "state/buffers").iterdir() if path.is_dir()]


def test_the_logger_shows_events_as_inert_text(rig):
    append(rig.input, "a\x1b[2Jbcdef\n")
    assert r": a\u{1b}[2Jb" + "\n" in rig.agent(store={"type": "logger", "max_bytes": 6}).once().stderr


def test_bytes_that_are_not_text_name_files_of_their_own(rig):
    values = [b"\xff", b"\xfe", b"%FF", b"\0", b"..", b"", b"/", b"x" * 5000, b"x" * 5001, "é".encode() * 200]
    append(rig.input, b"".join(value + b"|\n" for value in values))
    agent = rig.agent(
        tail(interceptors=BY_LINE), file("out/{header.name}/{category}-{host}_{seq}", in_progress_suffix=".tmp")
    )
    agent.once()
    assert Counter(path.read_bytes() for path in agent.files()) == Counter(value + b"|\n" for value in values)


def test_a_hundred_thousand_categories_under_256_descriptors(rig):
    count = int(os.environ.get("CATEGORIES", 100_000))
    collector = rig.collector(file("out/{category}_{seq}", close_idle="10s")).start(descriptors=256)
    threads = collector.proc("Threads")
    append(rig.input, "".join(f"c{number}|\n" for number in range(count)))
    rig.agent(tail(interceptors=BY_LINE), network(collector)).once()
    wait_for(lambda: collector.status()["events"]["delivered"] == count, timeout=count / 300)
    assert collector.proc("VmHWM") < (128 << 10) * count / 100_000 and collector.proc("Threads") <= threads + 4
    entries = list(os.scandir(collector.dir / "out"))
    assert len(entries) == count
    assert all(Path(entry).read_text() == entry.name.removesuffix("_000000") + "|\n" for entry in entries)
    wait_for(lambda: collector.proc("RssAnon") < 16 << 10, timeout=60, what=lambda: collector.proc("RssAnon"))


def test_a_source_that_would_read_its_own_output_is_refused(rig):
    agent = rig.agent(tail("**/*.log"), file("out/%Y/{category}.log"))
    assert "would read its own output" in rig.fails("validate", "--config", agent.config)
    agent.configure(source=[tail("**/*.log", exclude=["out/**"])]).run("validate")


def test_a_stopped_agents_buffer_shows_its_backlog(rig):
    append(rig.input, "a\nb\n")
    agent = rig.agent(store={"type": "buffer", "name": "later", "store": network(free_port())}).start()
    wait_for(lambda: "2 events wait for later, in its own spool" in agent.run("spool", "inspect").stdout)
    agent.stop()
    assert "2 events wait for later, in its own spool" in agent.run("spool", "inspect").stdout


def test_a_number_goes_before_both_extensions_of_a_compressed_file(rig):
    append(rig.input, "a\nb\n")
    agent = rig.agent(store=file("out/web.log.gz", compression="gzip", rotate_events=1))
    agent.once()
    assert names(agent) == ["web.log.gz", "web_000001.log.gz"]
