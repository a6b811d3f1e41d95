"""One large log into each outside service, beside Fluent Bit where it has that output."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator

import programs
from harness import Run, Table, free_port, is_listening, size_of, wait_for
from servers import Hdfs, Kafka, Minio

TURNS = 3


def race(run: Run, title: str, ours: Table, theirs: Table | None, done: Callable[[int], bool]) -> str:
    """`done` says whether the log has arrived so many times."""
    starts: list[Callable[[Run], object]] = [lambda turn: programs.edge_agent(store=ours)(turn, "local")]
    if theirs and f"  {theirs['name']} " in subprocess.getoutput("fluent-bit --help").partition("Outputs")[2]:
        starts.append(lambda turn: programs.fluent_bit(turn, "local", theirs))
    turns: list[tuple[float, float, float]] = []
    for count, start in enumerate(starts * TURNS, 1):
        turn = Run(run.dir / title, run.input, run.tls)
        turn.dir.mkdir()
        os.sync()
        began = time.monotonic()
        start(turn)
        try:
            wait_for(lambda count=count: done(count), f"{title}; see {turn.dir}/messages")  # type: ignore[misc]
            turns.append((turn.cpu(), time.monotonic() - began, turn.processes[0].mebibytes()))
        finally:
            turn.end()
        shutil.rmtree(turn.dir)
    costs = [sorted(turns[index :: len(starts)])[TURNS // 2] for index in range(len(starts))]
    ours_cost, *peer = (f"{cpu:.2f} CPU s, {wall:.1f} s, {memory:.0f} MiB" for cpu, wall, memory in costs)
    return f"{title}: {ours_cost}" + (f"; Fluent Bit {peer[0]}; {costs[1][0] / costs[0][0]:.1f}x" if peer else "")


def otlp(run: Run) -> Iterator[str]:
    source, store = {"type": "otlp", "listen": run.port}, {"type": "file", "path": run.output}
    receiver = run.start(run.edge_agent("receiver", {"source": [source], "store": [store]}))
    wait_for(lambda: is_listening(run.port), "the receiver")
    theirs: Table = {"name": "opentelemetry", "host": "127.0.0.1", "port": run.port, "logs_body_key": "$log"}
    theirs |= {"log_response_payload": "off", "retry_limit": "no_limits"}
    ours = {"type": "otlp", "url": f"http://127.0.0.1:{run.port}"}
    yield race(run, "otlp", ours, theirs, lambda count: size_of(run.output) >= count * size_of(run.input))
    receiver.end()


def s3(run: Run) -> Iterator[str]:
    from minio import Minio as Client

    run.services.append(minio := Minio(run.dir / "minio", free_port))
    client = Client(f"127.0.0.1:{minio.port}", minio.KEY, minio.SECRET, secure=False, region="us-east-1")
    os.environ.update(AWS_ACCESS_KEY_ID=minio.KEY, AWS_SECRET_ACCESS_KEY=minio.SECRET, AWS_EC2_METADATA_DISABLED="true")
    ours = minio.store("{seq}") | {"rotate_size": "50MB", "rotate_every": "5s"}
    theirs: Table = {
        "name": "s3",
        "bucket": "logs",
        "endpoint": ours["endpoint"],
        "region": "us-east-1",
        "log_key": "log",
    }
    theirs |= {
        "total_file_size": "50M",
        "upload_timeout": "5s",
        "use_put_object": "on",
        "store_dir": run.dir / "s3/staged",
    }

    def done(count: int) -> bool:
        time.sleep(0.2)
        return sum(it.size or 0 for it in client.list_objects("logs", recursive=True)) >= count * size_of(run.input)

    yield race(run, "s3", ours, theirs, done)


def hdfs(run: Run) -> Iterator[str]:
    run.services.append(cluster := Hdfs(run.dir / "cluster", free_port))
    store = {"type": "hdfs", "path": f"hdfs://{cluster.address}/logs/{{seq}}", "rotate_size": "128MiB"}

    def done(count: int) -> bool:
        time.sleep(0.2)
        blocks = (cluster.dir / "data/dfs/data").rglob("blk_*[0-9]")
        return sum(map(size_of, blocks)) >= count * size_of(run.input)

    yield race(run, "hdfs", store, None, done)


def kafka(run: Run) -> Iterator[str]:
    from confluent_kafka import Consumer, TopicPartition

    run.services.append(cluster := Kafka())
    cluster.mock("topic_create", b"logs", 4, 1)
    brokers, lines = ",".join(cluster.brokers), run.input.read_bytes().count(b"\n")
    watcher = Consumer({"bootstrap.servers": brokers, "group.id": "watcher"})
    ours = {"type": "kafka", "brokers": cluster.brokers, "topic": "logs", "send_headers": False}
    theirs: Table = {"name": "kafka", "brokers": brokers, "topics": "logs", "format": "raw", "raw_log_key": "log"}
    theirs |= {"rdkafka.compression.codec": "lz4", "rdkafka.enable.idempotence": "true", "queue_full_retries": 0}
    theirs |= {"rdkafka.queue.buffering.max.messages": 10_000_000}

    def done(count: int) -> bool:
        time.sleep(0.1)
        ends = (watcher.get_watermark_offsets(TopicPartition("logs", number), 10) for number in range(4))
        return sum(end for _, end in ends) >= count * lines

    yield race(run, "kafka", ours, theirs, done)
    watcher.close()
