"""The hdfs store, against a real NameNode and DataNode, read back with Hadoop's own client."""

import time

import pytest
from rig import append, free_port, kill_often, needs_servers, numbered, tail, wait_for
from servers import Hdfs, Kerberos

pytestmark = needs_servers


@pytest.fixture(scope="module")
def hdfs(tmp_path_factory):
    cluster = Hdfs(tmp_path_factory.mktemp("hdfs"), free_port)
    yield cluster
    cluster.close()


def store(hdfs, path, **keys):
    return {"type": "hdfs", "path": f"hdfs://{hdfs.address}/{path}", **keys}


def names(hdfs, directory):
    listed = hdfs.shell("-ls", "-R", directory).decode().splitlines()
    return [line.split()[-1] for line in listed if line.startswith("-")]


def test_each_line_once_in_every_format_across_kills(rig, hdfs):
    formats = {"a/{seq}.log": {}, "b/{seq}.gz": {"compression": "gzip"}}
    formats["c/{seq}"] = {"format": "sequence", "sequence_value": "text"}
    agent = rig.agent(
        store=[store(hdfs, f"kills/{path}", rotate_size="2MiB", **keys) for path, keys in formats.items()]
    )
    written = kill_often(rig, agent, times=6, longest=1.5)
    assert not [name for name in names(hdfs, "/kills") if name.endswith(".tmp")]
    assert hdfs.shell("-text", "/kills/[ab]/*") == written * 2
    assert [line.split(b"\t")[1] for line in hdfs.shell("-text", "/kills/c/*").splitlines()] == written.splitlines()


def test_an_open_file_can_be_read_and_outlives_the_namenode(rig, hdfs):
    agent = rig.agent(store=store(hdfs, "restart/{seq}.log", timeout="10s")).start()
    append(rig.input, numbered(0, 1000))
    wait_for(lambda: hdfs.shell("-cat", "/restart/*.log.tmp") == numbered(0, 1000), 60, agent.log)
    hdfs.kill("NameNode")
    append(rig.input, numbered(1000, 200_000))
    wait_for(lambda: "cannot reach HDFS" in str(agent.status()["problems"]), 90, agent.log)
    append(rig.input, numbered(200_000, 201_000))
    hdfs.start("NameNode")
    wait_for(lambda: hdfs.shell("-cat", "/restart/*") == numbered(0, 201_000), 180, agent.log)
    agent.kill()
    agent.once()
    (name,) = names(hdfs, "/restart")
    assert name.endswith(".log") and hdfs.shell("-cat", name) == numbered(0, 201_000)


def test_two_collectors_share_a_path_on_a_name_service(rig, hdfs):
    append(rig.input, numbered(0, 25))
    shared = {"type": "hdfs", "path": "hdfs:///shared/{category}/%Y/events.{seq}", "config_dir": hdfs.dir / "client"}
    shared |= {"rotate_events": 10, "close_idle": "1s", "max_open_files": 1}
    agents = [rig.agent(tail(category="a:b"), shared, name=name).start() for name in "xy"]
    wait_for(lambda: sum(not name.endswith(".tmp") for name in names(hdfs, "/shared")) == 6, 60, agents[0].log)
    assert all(name.startswith(f"/shared/a%3Ab/{time.gmtime().tm_year}/events.") for name in names(hdfs, "/shared"))
    assert sorted(hdfs.shell("-cat", "/shared/*/*/*").splitlines()) == sorted(numbered(0, 25).splitlines() * 2)


def test_a_refused_user_loses_nothing(rig, hdfs):
    hdfs.shell("-mkdir", "/closed")
    append(rig.input, "a\n")
    agent = rig.agent(store=store(hdfs, "closed/{seq}", user="guest", rotate_events=1)).start()
    wait_for(lambda: "ermission denied" in str(agent.status()["problems"]), what=agent.log)
    hdfs.shell("-chown", "guest", "/closed")
    wait_for(lambda: agent.status()["healthy"], what=agent.log)
    assert hdfs.shell("-cat", "/closed/*") == b"a\n"


def test_stores_that_differ_only_in_their_cluster_are_two(rig, hdfs):
    Hdfs.configure(rig.dir / "other", {"fs.defaultFS": f"hdfs://127.0.0.1:{free_port()}"})
    stores = [{"type": "hdfs", "path": "hdfs:///twins/{seq}", "config_dir": it} for it in ("../other", hdfs.conf)]
    append(rig.input, "a\n")
    agent = rig.agent(store={"type": "failover", "stores": stores}).start()
    wait_for(lambda: hdfs.shell("-cat", "/twins/*") == b"a\n", 90, agent.log)


def test_kerberos_with_a_keytab_and_with_a_ticket_that_comes_late(rig):
    rig.closers.append(kerberos := Kerberos(rig.dir / "kdc", free_port))
    kerberos.start()
    rig.closers.append(hdfs := Hdfs(rig.dir / "hdfs", free_port, kerberos))
    hdfs.shell("-chmod", "777", "/")
    rig.env |= kerberos.env
    append(rig.input, numbered(0, 1000))
    login = {"principal": "shipper@TEST", "keytab": kerberos.keytab}
    rig.agent(store=store(hdfs, "keytab/{seq}", config_dir=hdfs.conf, **login)).once()
    assert hdfs.shell("-cat", "/keytab/*") == numbered(0, 1000) and b" shipper " in hdfs.shell("-ls", "/keytab")

    agent = rig.agent(store=store(hdfs, "ticket/{seq}", config_dir=hdfs.conf), name="late").start()
    wait_for(lambda: "Kerberos" in str(agent.status()["problems"]), what=agent.log)
    kerberos.run("kinit", "-k", "-t", kerberos.keytab, "shipper")
    wait_for(lambda: hdfs.shell("-cat", "/ticket/*") == numbered(0, 1000), 60, agent.log)
