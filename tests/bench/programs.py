"""How each program is set up for each part of a job.

edge-agent runs on its defaults, syncing on both tiers. The peers are tuned for throughput, run
on jemalloc, and never sync; rsyslog's sender gets no acknowledgements either.
"""

import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from harness import Run, Table

Part = Literal["local", "filter", "tcp", "send", "receive"]
Starter = Callable[[Run, Part], None]

JEMALLOC = {"LD_PRELOAD": ":".join(map(str, Path("/usr/lib").glob("*/libjemalloc.so.2")))}
ACCESS_LOG: Table = {"type": "wasm", "plugin": "access-log", "config": {"drop_status": [200], "mask_ip": True}}


def edge_agent(
    interceptors: list[Table] | None = None,
    source: Table | None = None,
    link: Table | None = None,
    store: Table | None = None,
) -> Starter:
    def start(run: Run, part: Part) -> None:
        address, chain = f"127.0.0.1:{run.port}", interceptors or ([ACCESS_LOG] if part == "filter" else [])
        tail = {"type": "netcat", "listen": address} if part == "tcp" else {"type": "taildir", "paths": [run.input]}
        settings: Table = {"source": [tail | {"interceptors": chain} | (source or {})]}
        if part == "receive":
            settings = {"central": {"listen": address}}
        network = {"type": "network", "address": f"localhost:{run.port}"} | (link or {})
        settings["store"] = [network if part == "send" else store or {"type": "file", "path": run.output}]
        run.start(run.edge_agent(part, settings))

    return start


def compile_plugins(run: Run, part: str, interceptors: list[Table]) -> None:
    """Fills the cache, as any start but the first finds it."""
    settings = {"source": [{"type": "stdin", "interceptors": interceptors}], "store": [{"type": "null"}]}
    subprocess.run(run.edge_agent(part, settings), stdin=subprocess.DEVNULL, capture_output=True, check=True)


def rsyslog(run: Run, part: Part) -> None:
    files = {"CAFile": "ca", "CertFile": "cert", "KeyFile": "key"}
    tls = " ".join(f'defaultNetstreamDriver{key}="{run.tls}/{name}.pem"' for key, name in files.items())
    listen = f'address="127.0.0.1" port="{run.port}" supportOctetCountedFraming="off" ruleset="job"'
    state = 'persistStateAfterSubmission="on"' if run.careful else ""
    source = {
        "tcp": f'module(load="imptcp" threads="1") input(type="imptcp" {listen})',
        "receive": 'module(load="imtcp" StreamDriver.Name="ossl" StreamDriver.Mode="1" PermittedPeer="localhost" '
        f'StreamDriver.AuthMode="x509/name") input(type="imtcp" {listen})',
    }.get(part, f'module(load="imfile") input(type="imfile" file="{run.input}" tag="job" ruleset="job" {state})')
    actions = f'action(type="omfile" file="{run.output}" template="raw" ioBufferSize="256k")'
    if part == "send":
        actions = (
            f'action(type="omfwd" target="127.0.0.1" port="{run.port}" protocol="tcp" template="raw" '
            'StreamDriver="ossl" StreamDriverMode="1" StreamDriverAuthMode="x509/name" '
            'StreamDriverPermittedPeers="localhost" action.resumeRetryCount="-1" action.resumeInterval="1")'
        )
    if part == "filter":
        mask = 'action(type="mmanon" ipv4.bits="8" ipv4.mode="zero" ipv6.enable="off" embeddedipv4.enable="off")'
        source, actions = f'module(load="mmanon") {source}', f'if $msg contains "\\" 200 " then stop\n{mask}\n{actions}'
    config = f"""
        global(workDirectory="{run.dir}" net.enableDNS="off" parser.escapeControlCharactersOnReceive="off" {tls})
        template(name="raw" type="string" string="%rawmsg%\\n")
        {source}
        ruleset(name="job" queue.type="FixedArray" queue.size="50000" queue.dequeueBatchSize="2048") {{ {actions} }}
    """
    run.start(["rsyslogd", "-n", "-f", run.write(f"{part}.conf", config), "-i", f"{run.dir}/{part}.pid"], JEMALLOC)


def fluent_bit(run: Run, part: Part, output: Table | None = None) -> None:
    tls = {"tls": "on", "tls.verify": "on", "tls.ca_file": run.tls / "ca.pem"}
    tls |= {"tls.crt_file": run.tls / "cert.pem", "tls.key_file": run.tls / "key.pem"}
    listen = {"listen": "127.0.0.1", "port": run.port}
    service: Table = {"flush": 0.1, "grace": 1, "log_level": "error"}
    source: Table = {"name": "tail", "path": run.input, "read_from_head": "on", "file_cache_advise": "off"}
    source |= {
        "buffer_chunk_size": "256k",
        "buffer_max_size": "256k",
        "static_batch_size": "4M",
        "mem_buf_limit": "64M",
    }
    store: Table = {"name": "file", "path": run.dir, "file": run.output.name, "format": "template", "template": "{log}"}
    filters: list[Table] = []
    if part == "tcp":
        source = {"name": "tcp", "format": "none", "chunk_size": 256, "buffer_size": 1024} | listen
    elif part == "receive":
        service |= {"storage.path": run.dir / "chunks", "storage.max_chunks_up": 32}
        source = {"name": "forward", "storage.type": "filesystem", "tls.verify_client_cert": "on"} | listen | tls
        source |= {"buffer_chunk_size": "4M", "buffer_max_size": "16M"}
    elif part == "send":
        service["flush"] = 0.001
        source |= dict.fromkeys(["buffer_chunk_size", "buffer_max_size", "static_batch_size"], "128k")
        source |= {"mem_buf_limit": "100k", "db": run.dir / "positions", "db.locking": "on"}
        store = {"name": "forward", "host": "127.0.0.1", "port": run.port, "require_ack_response": "on"} | tls
        store |= {"retry_limit": "no_limits", "workers": 1}
    elif part == "filter":
        # It has no filter that replaces, so a parser takes the line apart and the template joins it.
        parser = {"name": "octet", "format": "regex", "regex": r"^(?<before>\d+\.\d+\.\d+)\.\d+(?<after> .*)$"}
        service["parsers_file"] = run.write("parsers.conf", sections([("PARSER", parser)]))
        filters = [
            {"name": "grep", "exclude": r"log \x22 200\x20"},
            {"name": "parser", "key_name": "log", "parser": "octet"},
        ]
        store["template"] = "{before}.0{after}"
    stages = [("FILTER", stage | {"match": "*"}) for stage in filters] + [
        ("OUTPUT", (output or store) | {"match": "*"})
    ]
    config = sections([("SERVICE", service), ("INPUT", source), *stages])
    run.start(["fluent-bit", "-c", run.write(f"{part}.conf", config)], JEMALLOC)


def sections(tables: list[tuple[str, Table]]) -> str:
    return "".join(
        f"[{name}]\n" + "".join(f"    {key} {value}\n" for key, value in table.items()) for name, table in tables
    )


def peers() -> dict[str, Starter]:
    known = {"rsyslogd": rsyslog, "fluent-bit": fluent_bit}
    return {name: start for name, start in known.items() if shutil.which(name)}
