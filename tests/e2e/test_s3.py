"""The s3 store, against MinIO."""

import gzip
import random
import signal

import pytest
from rig import append, file, free_port, kill_often, needs_servers, numbered, tail, wait_for
from servers import Minio

pytestmark = needs_servers


@pytest.fixture
def minio(rig):
    rig.closers.append(Minio(rig.dir / "minio", free_port))
    return rig.closers[-1]


def client(minio):
    from minio import Minio as Client

    return Client(f"127.0.0.1:{minio.port}", minio.KEY, minio.SECRET, secure=False, region="us-east-1")


def objects(minio):
    listed = client(minio).list_objects("logs", recursive=True)
    return {it.object_name: client(minio).get_object("logs", it.object_name).read() for it in listed}


def unhurried(minio, path):
    """The default period would end a file in the middle of a test now and then."""
    return minio.store(path) | {"rotate_every": "3650d"}


def test_each_line_once_across_kills(rig, minio):
    store = minio.store("{category}/%F_{seq}.gz") | {"compression": "gzip", "rotate_size": "200KiB"}
    agent = rig.agent(tail(category="../a b"), store)
    written = kill_often(rig, agent, times=12)
    stored = objects(minio)
    assert len(stored) > 12 and all(name.startswith("%2E.%2Fa b/") for name in stored)
    assert gzip.decompress(b"".join(stored.values())) == written
    assert not [path for path in agent.files("state/uploads") if path.name != "ledger"]


def test_a_large_object_goes_to_the_configured_endpoint(rig, minio):
    rig.env["AWS_ENDPOINT_URL_S3"] = f"http://127.0.0.1:{free_port()}"
    lines = b"".join(random.Random(n).randbytes(5000).hex().encode() + b"\n" for n in range(3000))
    append(rig.input, lines)
    rig.agent(store=unhurried(minio, "all.log")).once()
    assert list(objects(minio).values()) == [lines]


def test_damage_on_the_way_is_refused_and_mended(rig, minio):
    proxy = rig.proxy(minio)
    proxy.alter = lambda data: data.replace(b"line", b"lime")
    append(rig.input, numbered(0, 10))
    store = minio.store("{seq}") | {"endpoint": f"http://127.0.0.1:{proxy.port}", "rotate_events": 10}
    agent = rig.agent(store=store).start()
    wait_for(lambda: "checksum" in str(agent.status()["problems"]).lower(), what=agent.log)
    proxy.alter = bytes
    assert list(wait_for(lambda: objects(minio)).values()) == [numbered(0, 10)]


def test_a_frozen_service_is_told_of_and_waited_for(rig, minio):
    headers = {"x-amz-storage-class": "REDUCED_REDUNDANCY"}
    agent = rig.agent(store=minio.store("{seq}") | {"rotate_events": 1, "headers": headers}).start()
    append(rig.input, "a\n")
    wait_for(lambda: objects(minio))
    minio.process.send_signal(signal.SIGSTOP)
    append(rig.input, "b\n")
    wait_for(lambda: "no answer" in str(agent.status()["problems"]), 60, agent.log)
    minio.process.send_signal(signal.SIGCONT)
    wait_for(lambda: list(objects(minio).values()) == [b"a\n", b"b\n"] and agent.status()["healthy"])
    assert {it.storage_class for it in client(minio).list_objects("logs")} == {"REDUCED_REDUNDANCY"}


def test_an_outage_and_a_refused_key_lose_nothing(rig, minio):
    store = minio.store("{seq}") | {"rotate_every": "1s"}
    append(rig.input, numbered(0, 100))
    agent = rig.agent(store=store | {"secret_access_key": "mistyped"}).start()
    wait_for(lambda: "SignatureDoesNotMatch" in str(agent.status()["problems"]), what=agent.log)
    assert "mistyped" not in agent.log() + str(agent.status())
    agent.reload(store=[store])
    wait_for(lambda: objects(minio))
    minio.close()
    append(rig.input, numbered(100, 200))
    wait_for(lambda: "cannot reach S3" in str(agent.status()["problems"]), what=agent.log)
    append(rig.input, numbered(200, 300))
    wait_for(lambda: not agent.status()["delivering"])
    minio.start()
    wait_for(lambda: b"".join(objects(minio).values()) == numbered(0, 300), 60, agent.log)


def test_staged_files_outlive_a_change_of_the_store(rig, minio):
    agent = rig.agent(store=unhurried(minio, "old/{seq}")).start()
    append(rig.input, "a\n")
    wait_for(lambda: agent.status()["events"]["delivered"])
    minio.close()
    agent.reload(store=[file()])
    assert "were not uploaded" in str(agent.status()["problems"])
    minio.start()
    agent.reload(store=[unhurried(minio, "new/{seq}")])
    assert [(name[:4], body) for name, body in wait_for(lambda: objects(minio)).items()] == [("old/", b"a\n")]


def test_a_store_that_ran_beside_a_removed_one_does_not_get_its_files(rig, minio):
    agent = rig.agent(store=[unhurried(minio, "old/{seq}"), unhurried(minio, "new/{seq}")]).start()
    append(rig.input, "a\n")
    agent.wait_for_count("delivered", 2)
    minio.close()
    agent.reload(store=[unhurried(minio, "new/{seq}")])
    assert "were not uploaded" in str(agent.status()["problems"])
    minio.start()
    assert [(name[:4], body) for name, body in wait_for(lambda: objects(minio), 60).items()] == [("new/", b"a\n")]


def test_two_stores_that_change_at_once_do_not_get_each_others_files(rig, minio):
    agent = rig.agent(store=[unhurried(minio, "a/{seq}"), unhurried(minio, "b/{seq}")]).start()
    append(rig.input, "a\n")
    agent.wait_for_count("delivered", 2)
    minio.close()
    agent.reload(store=[unhurried(minio, "c/{seq}"), unhurried(minio, "d/{seq}")])
    assert str(agent.status()["problems"]).count("were not uploaded") == 2
