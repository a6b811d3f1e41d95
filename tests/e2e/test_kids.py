"""Kids' protocol, against redis-cli and redis-py."""

import contextlib
import socket
import subprocess

import pytest
from rig import append, file, free_port, network, numbered, tail, wait_for

redis = pytest.importorskip("redis", reason="tests/run installs the Redis clients")
BY_CATEGORY = file("out/{category}")


def serve(rig, *others, store=BY_CATEGORY, **keys):
    port = free_port()
    return rig.agent([{"type": "redis", "listen": port, **keys}, *others], store, name="kids").start(), port


def cli(*words, **options):
    return subprocess.run(["redis-cli", *map(str, words)], capture_output=True, timeout=30, **options).stdout


def test_the_usual_clients_with_their_defaults(rig):
    agent, port = serve(rig, {"type": "redis", "listen": "unix:kids.sock"})
    client = redis.Redis("127.0.0.1", port)
    assert client.ping() and client.publish("a", b"\xff\r\n") == 1 and client.execute_command("log", "a", "2") == 1
    for transaction in (True, False):
        pipeline = client.pipeline(transaction)
        for line in numbered(0, 50_000).splitlines():
            pipeline.publish(str(transaction), line)
        assert pipeline.execute() == [1] * 50_000
    assert client.info()["message_in"] == 100_002 and client.info("server")["connected_clients"] == 1
    for refused in ["GET k", "LOG a", "SUBSCRIBE a", "SHUTDOWN"]:
        assert cli("-p", port, *refused.split()).startswith(b"ERR")
    assert cli("-s", agent.dir / "kids.sock", "LOG", "b", "local") == b"1\n"
    assert b"errors: 0, replies: 2" in cli("-p", port, "--pipe", input=b"LOG b x\r\nLOG b y\r\n")
    agent.kill()
    agent.once()
    expected = {"a": b"\xff\r\n\n2\n", "b": b"local\nx\ny\n"} | dict.fromkeys(["True", "False"], numbered(0, 50_000))
    assert {path.name: path.read_bytes() for path in agent.files()} == expected


@pytest.mark.parametrize("options", [{}, {"protocol": 2}])
def test_subscribers_see_every_source(rig, options):
    agent, port = serve(rig, tail(category="web.access"), subscribe=True)
    client = redis.Redis("127.0.0.1", port, **options)
    subscriber = client.pubsub()

    def heard(count):
        messages = [wait_for(lambda: subscriber.get_message(timeout=1)) for _ in range(count)]
        return [(it["type"], it["channel"], it["data"]) for it in messages]

    subscriber.subscribe("db")
    subscriber.psubscribe("w[a-e]b.*")
    assert heard(2) == [("subscribe", b"db", 1), ("psubscribe", b"w[a-e]b.*", 2)]
    append(rig.input, numbered(0, 5000))
    assert heard(5000) == [("pmessage", b"web.access", line) for line in numbered(0, 5000).splitlines()]
    client.publish("other", "no")
    client.publish("db", "yes")
    assert heard(1) == [("message", b"db", b"yes")]
    subscriber.unsubscribe()
    assert heard(1) == [("unsubscribe", b"db", 1)]
    client.publish("db", "no more")
    subscriber.punsubscribe("w[a-e]b.*")
    assert heard(1) == [("punsubscribe", b"w[a-e]b.*", 0)]


@pytest.mark.parametrize("limit", ["hard", "soft"])
def test_a_subscriber_that_does_not_read_is_cut_off_and_slows_nothing(rig, limit):
    keys = {"hard_output_limit": "4MiB" if limit == "hard" else "100MiB", "soft_output_limit": "1MiB"}
    agent, port = serve(rig, tail(), subscribe=True, soft_output_time="1h" if limit == "hard" else "1s", **keys)
    with socket.create_connection(("127.0.0.1", port), timeout=20) as idler:
        idler.sendall(b"PSUBSCRIBE *\r\n")
        assert idler.recv(100).endswith(b":1\r\n")
        append(rig.input, numbered(0, 30_000, width=1000))
        agent.expect(numbered(0, 30_000, width=1000))
        agent.wait_for_log(f"{limit}_output_limit")
        with contextlib.suppress(ConnectionResetError):
            assert len(idler.makefile("rb").read()) < 30_000_000


def test_a_password_and_a_limit_on_clients(rig):
    kids, port = serve(rig, password="open sesame", max_clients=2)
    assert cli("-p", port, "LOG", "a", "x").startswith(b"NOAUTH")
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", port, password="wrong", retry=None).ping()
    append(rig.input, "sent\n")
    agent = rig.agent(tail(category="a"), network(port, protocol="redis", password="mistyped")).start()
    agent.wait_for_log("refuses `password`")
    agent.reload(store=[network(port, protocol="redis", password="open sesame")])
    kids.expect(b"sent\n")
    client = redis.Redis("127.0.0.1", port, password="open sesame")
    assert client.ping()
    with socket.create_connection(("127.0.0.1", port), timeout=10) as third:
        assert third.recv(100) == b"-ERR max number of clients reached\r\n"
    assert not any(word in kids.log() + agent.log() + str(agent.status()) for word in ["sesame", "mistyped"])


def test_only_what_kids_refuses_is_sent_again(rig):
    append(rig.input, "1\n2\n3\n")
    agent = rig.agent(tail(category="t"), {"type": "network", "protocol": "redis", "address": "unix:../kids.sock"})
    command = "*3\r\n$3\r\nLOG\r\n$1\r\nt\r\n$1\r\n{}\r\n".format
    with socket.create_server(str(rig.dir / "kids.sock"), family=socket.AF_UNIX) as listener:
        agent.start()
        kids = listener.accept()[0]
        for bodies, replies in [("123", b":1\r\n-ERR Some thing bad happens!\r\n:1\r\n"), ("2", b":1\r\n")]:
            expected = "".join(map(command, bodies)).encode()
            assert kids.recv(len(expected), socket.MSG_WAITALL) == expected
            kids.sendall(replies)
        agent.wait_for_count("delivered", 3)
