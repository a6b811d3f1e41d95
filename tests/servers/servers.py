"""The outside services that tests and measurements start, all on loopback."""

import ctypes
import os
import subprocess
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

Ports = Callable[[], int]


def wait_until(condition: Callable[[], object], log: Path) -> None:
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, log.read_text()[-3000:]
        time.sleep(0.1)


class Kerberos:
    """A KDC for the realm TEST, with the keys of `hdfs/localhost` and `shipper` in one keytab."""

    def __init__(self, directory: Path, free_port: Ports) -> None:
        directory.mkdir()
        self.config, self.keytab, address = directory / "krb5.conf", directory / "keytab", f"127.0.0.1:{free_port()}"
        self.config.write_text(f"""[libdefaults]
            default_realm = TEST
            dns_lookup_kdc = false
            dns_canonicalize_hostname = false
            udp_preference_limit = 1
            default_ccache_name = {directory}/tickets\n[realms]
            TEST = {{
                kdc = {address}
                kdc_listen = {address}
                kdc_tcp_listen = {address}
                database_name = {directory}/database
                key_stash_file = {directory}/stash
            }}""")
        self.env = {"KRB5_CONFIG": str(self.config), "KRB5_KDC_PROFILE": str(self.config)}
        self.run("kdb5_util", "create", "-s", "-P", "master")
        for principal in ("hdfs/localhost", "shipper"):
            self.run("kadmin.local", "addprinc", "-randkey", principal)
            self.run("kadmin.local", "ktadd", "-k", str(self.keytab), principal)

    def run(self, *words: str) -> None:
        subprocess.run(words, env=os.environ | self.env, check=True, capture_output=True)

    def start(self) -> None:
        self.process = subprocess.Popen(["krb5kdc", "-n"], env=os.environ | self.env)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def hadoop_settings(self) -> dict[str, object]:
        settings: dict[str, object] = {"hadoop.security.authentication": "kerberos", "hadoop.rpc.protection": "privacy"}
        for service in ("namenode", "datanode"):
            settings |= {
                f"dfs.{service}.kerberos.principal": "hdfs/localhost@TEST",
                f"dfs.{service}.keytab.file": self.keytab,
            }
        settings |= {"dfs.web.authentication.kerberos.principal": "hdfs/localhost@TEST", "dfs.webhdfs.enabled": "false"}
        return settings | {"dfs.block.access.token.enable": "true", "ignore.secure.ports.for.testing": "true"}


class Hdfs:
    """A NameNode and a DataNode, which clients also know as the name service `logs`."""

    def __init__(self, directory: Path, free_port: Ports, kerberos: Kerberos | None = None) -> None:
        self.kerberos = kerberos
        self.dir, self.conf, self.address = directory, directory / "conf", f"127.0.0.1:{free_port()}"
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        for name in ("hdfs", "datanode", "static"):
            (self.conf / "webapps" / name).mkdir(parents=True)
        services = ["namenode.http-address", "datanode.address", "datanode.ipc.address", "datanode.http.address"]
        settings: dict[str, object] = {f"dfs.{name}": f"127.0.0.1:{free_port()}" for name in services}
        settings |= {"fs.defaultFS": f"hdfs://{self.address}", "hadoop.tmp.dir": directory / "data"}
        settings |= {"dfs.replication": 1, "dfs.heartbeat.interval": 1, "dfs.namenode.safemode.extension": 0}
        settings |= kerberos.hadoop_settings() if kerberos else {}
        self.configure(self.conf, settings | {"dfs.datanode.hostname": "127.0.0.1", "dfs.blocksize": 8 << 20})
        # The first of the two NameNodes is never there.
        self.configure(
            directory / "client",
            {"fs.defaultFS": "hdfs://logs", "dfs.nameservices": "logs", "dfs.ha.namenodes.logs": "a,b"}
            | {"dfs.namenode.rpc-address.logs.a": f"127.0.0.1:{free_port()}"}
            | {"dfs.namenode.rpc-address.logs.b": self.address},
        )
        if kerberos:
            login = ["kinit", "-k", "-t", str(kerberos.keytab), "-c", str(directory / "tickets"), "hdfs/localhost"]
            wait_until(lambda: subprocess.run(login, env=os.environ | kerberos.env).returncode == 0, kerberos.config)
        subprocess.run(self.java("hdfs.server.namenode.NameNode", "-format"), check=True, capture_output=True)
        self.start("NameNode")
        self.start("DataNode")
        wait_until(lambda: b"Live datanodes (1)" in self.run("hdfs.tools.DFSAdmin", "-report"), self.dir / "DataNode")

    @staticmethod
    def configure(directory: Path, settings: dict[str, object]) -> None:
        items = (f"<property><name>{name}</name><value>{value}</value></property>" for name, value in settings.items())
        directory.mkdir(exist_ok=True)
        (directory / "core-site.xml").write_text(text := f"<configuration>{''.join(items)}</configuration>")
        (directory / "hdfs-site.xml").write_text(text)

    def java(self, main: str, *words: str) -> list[str]:
        jersey = [
            f"/usr/share/java/{name}.jar"
            for name in ("jsr311-api", "jersey1-core", "jersey1-server", "jersey1-servlet")
        ]
        path = ":".join([str(self.conf), *jersey, os.environ["HADOOP_JARS"] + "/*"])
        options = ["-Xmx300m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Djava.net.preferIPv4Stack=true"]
        if self.kerberos:
            options += [f"-Djava.security.krb5.conf={self.kerberos.config}"]
            options += [
                f"--add-opens=java.security.jgss/sun.security.krb5{it}=ALL-UNNAMED" for it in ("", ".internal.ktab")
            ]
        return ["java", *options, "-cp", path, f"org.apache.hadoop.{main}", *words]

    def run(self, main: str, *words: str) -> bytes:
        env = os.environ | ({"KRB5CCNAME": str(self.dir / "tickets")} if self.kerberos else {})
        return subprocess.run(self.java(main, *words), env=env, capture_output=True, timeout=120).stdout

    def shell(self, *words: str) -> bytes:
        return self.run("fs.FsShell", *words)

    def start(self, node: str) -> None:
        with (self.dir / node).open("ab") as log:
            command = self.java(f"hdfs.server.{node.lower()}.{node}")
            self.processes[node] = subprocess.Popen(command, stdout=log, stderr=log)

    def kill(self, node: str) -> None:
        self.processes[node].kill()
        self.processes.pop(node).wait()

    def close(self) -> None:
        for node in list(self.processes):
            self.kill(node)


class Minio:
    KEY, SECRET = "tester", "minio-secret-1"

    def __init__(self, directory: Path, free_port: Ports) -> None:
        self.dir, self.port, self.console = directory, free_port(), free_port()
        (directory / "data/logs").mkdir(parents=True)
        self.start()

    def start(self) -> None:
        env = {"MINIO_ROOT_USER": self.KEY, "MINIO_ROOT_PASSWORD": self.SECRET, "HOME": str(self.dir)}
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "PATH": os.environ["PATH"]}
        addresses = ["--address", f"127.0.0.1:{self.port}", "--console-address", f"127.0.0.1:{self.console}"]
        with (self.dir / "log").open("wb") as log:
            command = ["minio", "server", *addresses, str(self.dir / "data")]
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        wait_until(lambda: b"API:" in (self.dir / "log").read_bytes(), self.dir / "log")

    def store(self, path: str) -> dict[str, object]:
        keys = {"access_key_id": self.KEY, "secret_access_key": self.SECRET}
        return {"type": "s3", "path": f"s3://logs/{path}", "endpoint": f"http://127.0.0.1:{self.port}", **keys}

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class Kafka:
    """librdkafka's mock cluster, in this process."""

    def __init__(self, brokers: int = 3) -> None:
        package = find_spec("confluent_kafka")
        assert package and package.origin
        self.library = ctypes.CDLL(str(next(Path(package.origin).parents[1].glob("confluent_kafka.libs/librdkafka*"))))
        self.library.rd_kafka_new.restype = self.library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
        self.library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        handle = ctypes.c_void_p(self.library.rd_kafka_new(0, None, None, 0))
        self.cluster = ctypes.c_void_p(self.library.rd_kafka_mock_cluster_new(handle, brokers))
        self.brokers: list[str] = self.library.rd_kafka_mock_cluster_bootstraps(self.cluster).decode().split(",")

    def mock(self, name: str, *arguments: object) -> None:
        getattr(self.library, f"rd_kafka_mock_{name}")(self.cluster, *arguments)

    def close(self) -> None:
        self.mock("cluster_destroy")
