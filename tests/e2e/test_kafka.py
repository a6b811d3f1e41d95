"""The kafka store and source, against librdkafka's mock cluster, with kcat on the other side."""

import contextlib
import ctypes
import re
import socket
import ssl
import struct
import subprocess
import threading
import types

import pytest
from rig import append, file, free_port, needs_servers, network, numbered, tail, wait_for
from servers import Kafka

pytestmark = needs_servers
PRODUCE, METADATA = 0, 3
NOT_ENOUGH_REPLICAS, MESSAGE_TOO_LARGE, UNKNOWN_TOPIC, FORBIDDEN = 19, 10, 3, 29


@pytest.fixture
def kafka(rig):
    rig.closers.append(Kafka())
    return rig.closers[-1]


def kcat(kafka, *words, **options):
    command = ["kcat", "-q", "-b", ",".join(kafka.brokers), *words]
    return subprocess.run(command, capture_output=True, timeout=60, check=True, **options).stdout


def consume(kafka, topic, form="%s\n"):
    return kcat(kafka, "-C", "-e", "-t", topic, "-f", form)


def fail_next(kafka, *errors):
    kafka.mock(
        "push_request_errors_array", PRODUCE, ctypes.c_size_t(len(errors)), (ctypes.c_int * len(errors))(*errors)
    )


@pytest.mark.parametrize("compression", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_topics_keys_and_headers(rig, kafka, compression):
    append(rig.input, numbered(0, 5000))
    store = {"type": "kafka", "brokers": kafka.brokers, "topic": "logs.{category}", "key": "{host}"}
    rig.agent(tail(category="web"), store | {"compression": compression}, host="h").once()
    assert consume(kafka, "logs.web") == numbered(0, 5000)
    assert set(consume(kafka, "logs.web", "%k %h\n").splitlines()) == {
        f"h host=h,file={rig.dir}/agent/../in.log".encode()
    }


def test_errors_and_an_outage_lose_nothing(rig, kafka):
    agent = rig.agent(store={"type": "kafka", "brokers": kafka.brokers, "topic": "t", "key": "k"}).start()
    fail_next(kafka, NOT_ENOUGH_REPLICAS, NOT_ENOUGH_REPLICAS)
    append(rig.input, numbered(0, 1000))
    agent.wait_for_count("delivered", 1000)
    kafka.mock("broker_set_down", -1)
    append(rig.input, numbered(1000, 2000))
    wait_for(lambda: agent.status()["problems"], 60, agent.log)
    kafka.mock("broker_set_up", -1)
    agent.wait_for_count("delivered", 2000, 60)
    assert consume(kafka, "t") == numbered(0, 2000)


def test_what_kafka_never_takes_is_a_dead_letter(rig, kafka):
    append(rig.input, "t 1\nno/topic 2\nt 3\n")
    topics = [{"type": "extract", "pattern": r"^(?<topic>\S+)"}]
    store = {"type": "kafka", "brokers": kafka.brokers, "topic": "{header.topic}", "key": "k"}
    agent = rig.agent(tail(interceptors=topics), store)
    assert "dead letters 1" in agent.once().stdout
    append(rig.input, "t 4\n")
    fail_next(kafka, MESSAGE_TOO_LARGE)
    assert "dead letters 1" in agent.once().stdout
    assert consume(kafka, "t") == b"t 1\nt 3\n"


def test_the_source_commits_only_what_is_synced(rig, kafka):
    def produce(start, stop):
        lines = b"".join(b"k:" + line for line in numbered(start, stop).splitlines(keepends=True))
        kcat(kafka, "-P", "-t", "in", "-K", ":", "-H", "zone=eu", "-z", "gzip", input=lines)

    produce(0, 3000)
    agent = rig.agent({"type": "kafka", "brokers": kafka.brokers, "topics": "in"}, network(free_port()))
    agent.configure(spool={"max_size": "1KiB"}).start()
    wait_for(lambda: agent.status()["sources"][0]["paused"], 60, agent.log)
    produce(3000, 6000)
    agent.stop()
    agent.configure(store=[file(format="json")], spool={}).once()
    events = agent.events()
    assert [it["body"] for it in events] == numbered(0, 6000).decode().splitlines()
    assert events[0]["category"] == "in" and events[0]["headers"].items() >= {"key": "k", "zone": "eu"}.items()


def test_keys_have_the_partitions_that_other_clients_give_them(rig, kafka):
    keys = [f"key{'é' * (n % 5)}{n}" for n in range(200)]
    lines = "".join(f"{key}:\n" for key in keys)
    kcat(kafka, "-P", "-t", "theirs", "-K", ":", "-X", "partitioner=murmur2", input=lines.encode())
    append(rig.input, lines)
    store = {"type": "kafka", "brokers": kafka.brokers, "topic": "ours", "key": "{header.k}"}
    rig.agent(tail(interceptors=[{"type": "extract", "pattern": "^(?<k>[^:]+)"}]), store).once()
    ours, theirs = (sorted(consume(kafka, topic, "%k %p\n").splitlines()) for topic in ("ours", "theirs"))
    assert ours == theirs and len(ours) == 200


def test_two_members_share_a_topic_in_every_compression(rig, kafka):
    kafka.mock("topic_create", b"in", 4, 1)
    for partition, codec in enumerate(["none", "snappy", "lz4", "zstd"]):
        kcat(kafka, "-P", "-t", "in", "-p", str(partition), "-z", codec, input=numbered(0, 1000))
    # Unlike Kafka, the mock refuses a member that asks for its share after the leader. So the leader's lookup is slow.
    for broker in [1, 2, 3] * 20:
        kafka.mock("broker_push_request_error_rtts", broker, METADATA, ctypes.c_size_t(1), 0, 1000)
    kafka.mock("group_initial_rebalance_delay_ms", 8000)
    agents = [rig.agent({"type": "kafka", "brokers": kafka.brokers, "topics": "in"}, name=it) for it in "ab"]
    for agent in agents:
        agent.start(wait=False)
    for agent in agents:
        assert sorted(agent.wait_for_lines(2000, 60)) == sorted(numbered(0, 1000).splitlines() * 2)


@pytest.mark.parametrize("when", ["metadata", "produce"])
def test_a_forbidden_topic_holds_up_no_other(rig, kafka, when):
    if when == "metadata":
        kafka.mock("topic_set_error", b"closed", FORBIDDEN)
    else:
        fail_next(kafka, *[FORBIDDEN] * 1000)
    sources = [tail(category="closed"), tail("../open.log", category="open")]
    append(rig.input, "a\n")
    agent = rig.agent(sources, {"type": "kafka", "brokers": kafka.brokers, "topic": "{category}"}).start()
    agent.wait_for_count("dead", 1)
    kafka.mock("clear_request_errors", PRODUCE)
    append(rig.dir / "open.log", "b\n")
    agent.wait_for_count("delivered", 1)
    assert consume(kafka, "open") == b"b\n"


def test_records_whose_answer_is_lost_stay_with_their_partition(rig):
    rig.closers.append(kafka := Kafka(brokers=1))
    kafka.mock("topic_create", b"t", 4, 1)
    agent = rig.agent(store={"type": "kafka", "brokers": kafka.brokers, "topic": "t"}).start()
    kafka.mock("broker_push_request_error_rtts", 1, PRODUCE, ctypes.c_size_t(1), 0, 60_000)
    append(rig.input, "a\n")
    partition = int(wait_for(lambda: consume(kafka, "t", "%p")))
    kafka.mock("partition_set_leader", b"t", partition, -1)
    wait_for(lambda: "no leader" in agent.log() or agent.status()["events"]["delivered"], 60, agent.log)
    kafka.mock("partition_set_leader", b"t", partition, 1)
    agent.wait_for_count("delivered", 1)
    assert set(consume(kafka, "t", "%p\n").split()) == {b"%d" % partition}


def test_the_source_starts_at_the_end_and_reads_on_while_a_topic_is_missing(rig, kafka):
    kcat(kafka, "-P", "-t", "old", input=b"before\n")
    kcat(kafka, "-P", "-t", "new", input=b"first\n")
    kafka.mock("topic_set_error", b"new", UNKNOWN_TOPIC)
    agent = rig.agent({"type": "kafka", "brokers": kafka.brokers, "topics": ["old", "new"], "start_at": "end"}).start()
    agent.wait_for_log("refuses the topic new")
    kcat(kafka, "-P", "-t", "old", input=b"after\n")
    agent.expect(b"after\n")
    kafka.mock("topic_set_error", b"new", 0)
    agent.expect(b"after\nfirst\n", 90)


def test_a_broker_with_older_versions_of_the_protocol(rig):
    """Debian's kcat has an older mock of its own."""
    command = ["kcat", "-X", "test.mock.num.brokers=1", "-b", f"127.0.0.1:{free_port()}", "-P", "-t", "x", "-d", "mock"]
    rig.spawn(*command, stdin=subprocess.PIPE, stderr=(rig.dir / "said").open("w"))
    brokers = [wait_for(lambda: re.search(r"bootstrap.servers=(\S+)", (rig.dir / "said").read_text()))[1]]
    append(rig.input, numbered(0, 1000))
    rig.agent(store={"type": "kafka", "brokers": brokers, "topic": "t", "key": "k"}).once()
    assert consume(types.SimpleNamespace(brokers=brokers), "t") == numbered(0, 1000)
    reader = rig.agent({"type": "kafka", "brokers": brokers, "topics": "t"}, name="reader")
    reader.once()
    assert reader.stored() == numbered(0, 1000)


def guard(listener, context, broker, passwords):
    """The mock has no TLS or SASL, so this does both in front of it, as the protocol's guide describes."""

    def take(stream):
        return stream.recv(struct.unpack(">i", stream.recv(4))[0])

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    def serve(client):
        with contextlib.suppress(OSError, struct.error), context.wrap_socket(client, server_side=True) as client:
            while True:
                request = take(client)
                key, admitted = struct.unpack(">h", request[:2])[0], request.rsplit(b"\0", 1)[-1] in passwords
                if key == 18:
                    reply = b"\0\0\0\0\0\5" + struct.pack(">15h", 0, 3, 7, 3, 0, 8, 17, 0, 1, 22, 0, 1, 36, 0, 1)
                elif key == 17:
                    reply = b"\0\0\0\0\0\1\0\5PLAIN"
                else:
                    reply = (b"\0\0\xff\xff" if admitted else b"\0\x3a\0\6denied") + bytes(12)
                client.sendall(struct.pack(">i", len(reply) + 4) + request[4:8] + reply)
                if key == 36:
                    break
            with socket.create_connection(("127.0.0.1", broker)) as server:
                threading.Thread(target=pump, args=(server, client), daemon=True).start()
                admitted and pump(client, server)

    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()


def test_tls_and_a_password_that_is_refused_at_first(rig):
    kafka, port, passwords = Kafka(brokers=1), free_port(), []
    rig.issue("broker", "--collector", "--san", "127.0.0.1")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(rig.dir / "broker/tls/cert.pem", rig.dir / "broker/tls/key.pem")
    listener, broker = socket.create_server(("127.0.0.1", port)), int(kafka.brokers[0].split(":")[1])
    rig.closers += [listener, kafka]
    threading.Thread(target=guard, args=(listener, context, broker, passwords), daemon=True).start()
    kafka.mock("broker_set_host_port", 1, b"127.0.0.1", port)
    append(rig.input, "a\n")
    security = {"tls": {"ca": "tls/ca.pem"}, "sasl": {"username": "u", "password": "hunter2"}}
    agent = rig.agent(store={"type": "kafka", "brokers": f"127.0.0.1:{port}", "topic": "t", **security}).start()
    wait_for(lambda: "denied" in str(agent.status()["problems"]), what=agent.log)
    passwords.append(b"hunter2")
    agent.wait_for_count("delivered", 1)
    kafka.mock("broker_set_host_port", 1, b"127.0.0.1", broker)
    assert consume(kafka, "t") == b"a\n" and "hunter2" not in agent.log()
