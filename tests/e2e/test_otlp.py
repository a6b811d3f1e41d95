"""OTLP, against OpenTelemetry's own exporter and message classes."""

import gzip
import http.client
import http.server
import json
import threading
import time

import pytest
from rig import append, file, free_port, network, numbered, tail, wait_for

service = pytest.importorskip(
    "opentelemetry.proto.collector.logs.v1.logs_service_pb2", reason="tests/run installs OpenTelemetry"
)
from opentelemetry.exporter.otlp.proto.http import Compression  # noqa: E402
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter  # noqa: E402
from opentelemetry.sdk.logs import LoggerProvider  # noqa: E402
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor  # noqa: E402
from opentelemetry.sdk.resources import Resource  # noqa: E402


class Receiver(http.server.ThreadingHTTPServer):
    """Answers as `script` says for each request's bodies, and keeps the records that it accepts."""

    def __init__(self, rig, script):
        self.records, self.times = [], []
        receiver = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                data = self.rfile.read(int(self.headers["Content-Length"]))
                unpacked = gzip.decompress(data) if self.headers["Content-Encoding"] == "gzip" else data
                logs = service.ExportLogsServiceRequest.FromString(unpacked).resource_logs
                records = [
                    (it.resource, record) for it in logs for scope in it.scope_logs for record in scope.log_records
                ]
                receiver.times.append(time.monotonic())
                status, headers, body = script(self, [record.body.string_value for _, record in records])
                receiver.records += records if status == 200 else []
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", free_port()), Handler)
        self.store = {"type": "otlp", "url": f"http://127.0.0.1:{self.server_port}"}
        threading.Thread(target=self.serve_forever, daemon=True).start()
        rig.closers.append(self)

    def close(self):
        self.shutdown()

    def bodies(self):
        return [record.body.string_value for _, record in self.records]


def post(port, body, path="/v1/logs", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    headers = {"Content-Type": "application/json"} | {key.replace("_", "-"): value for key, value in headers.items()}
    connection.request("POST", path, body, headers)
    return connection.getresponse()


def as_json(text):
    return json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": [{"body": {"stringValue": text}}]}]}]})


@pytest.mark.parametrize("compression", [Compression.NoCompression, Compression.Gzip])
def test_from_the_official_exporter(rig, compression):
    port = free_port()
    agent = rig.agent({"type": "otlp", "listen": port}, file(format="json")).start()
    provider = LoggerProvider(Resource({"service.name": "shop", "host.name": "web-1"}))
    exporter = OTLPLogExporter(f"http://127.0.0.1:{port}/v1/logs", compression=compression)
    provider.add_log_record_processor(BatchLogRecordProcessor(exporter))
    logger = provider.get_logger("till")
    for number in range(1000):
        logger.emit(body=f"é {number}", severity_text="ERROR", attributes={"order": number})
    logger.emit(body={"paid": [1, True]})
    provider.shutdown()
    agent.kill()
    agent.once()
    events = agent.events()
    assert [it["body"] for it in events] == [f"é {n}" for n in range(1000)] + ['{"paid":[1,true]}']
    headers = {"host": "web-1", "severity": "ERROR", "order": "7", "otel.scope.name": "till"}
    assert events[7]["category"] == "shop" and events[7]["headers"].items() >= headers.items()


def test_what_the_source_refuses_and_how(rig):
    port = free_port()
    agent = rig.agent({"type": "otlp", "listen": port, "max_request_size": "1MiB"}, network(free_port()))
    agent.configure(spool={"max_size": "10KiB"}).start()
    assert post(port, "{}", "/v1/traces").status == 404 and post(port, "x", Content_Type="text/plain").status == 415
    assert post(port, "{").status == 400 and post(port, b"\xff", Content_Type="application/x-protobuf").status == 400
    assert post(port, gzip.compress(bytes(500 << 20), 1)[:1000_000], Content_Encoding="gzip").status == 413
    assert post(port, None, Content_Length=str(1 << 30)).status == 413 and agent.proc("VmHWM") < 100 << 10
    attributes = [{"key": str(number), "value": {"boolValue": True}} for number in range(1001)]
    crowded = {"resourceLogs": [{"scopeLogs": [{"logRecords": [{"attributes": attributes}]}]}]}
    assert post(port, json.dumps(crowded)).status in (400, 413)
    filler = "".join(map(str, range(20_000)))
    assert post(port, as_json(filler)).read() == b"{}"
    wait_for(lambda: agent.status()["sources"][0]["paused"])
    busy = post(port, as_json("refused"))
    assert (busy.status, busy.headers["Retry-After"]) == (503, "1")
    agent.reload(store=[file()])
    agent.expect(filler.encode() + b"\n")


def test_the_store_outlasts_throttles_and_a_refused_token(rig):
    answers, refusing = iter([(429, {"Retry-After": "2"}, b""), (503, {}, b"")]), threading.Event()

    def script(request, _):
        denial = (401, {}, f"bad token {request.headers['Authorization']}".encode())
        return next(answers, None) or (denial if refusing.is_set() else (200, {}, b""))

    refusing.set()
    receiver = Receiver(rig, script)
    append(rig.input, numbered(0, 30_000) + b"\xff\n")
    store = receiver.store | {"headers": {"Authorization": "Bearer hunter2"}, "compression": "gzip"}
    agent = rig.agent(tail(category="web", headers={"severity": "warning"}), store, host="h").start()
    wait_for(lambda: "401" in str(agent.status()["problems"]))
    assert receiver.times[1] - receiver.times[0] >= 2 and "hunter2" not in agent.log() + str(agent.status())
    refusing.clear()
    wait_for(lambda: len(receiver.records) > 30_000)
    assert receiver.bodies()[:-1] == numbered(0, 30_000).decode().splitlines()
    resource, record = receiver.records[-1]
    assert {it.key: it.value.string_value for it in resource.attributes} == {"service.name": "web", "host.name": "h"}
    assert (record.body.bytes_value, record.severity_number, record.attributes[0].key) == (b"\xff", 13, "file")
    assert abs(record.time_unix_nano / 1e9 - time.time()) < 600


def test_what_is_never_taken_is_a_dead_letter_and_what_is_rejected_is_counted(rig):
    def script(_, bodies):
        partial = service.ExportLogsServiceResponse(partial_success={"rejected_log_records": bodies.count("old")})
        return (413 if len(bodies) > 300 else 400 if "bad" in bodies else 200), {}, partial.SerializeToString()

    receiver = Receiver(rig, script)
    append(rig.input, numbered(0, 500) + b"bad\nold\n" + numbered(500, 1000))
    agent = rig.agent(store=receiver.store)
    assert "read 1002, delivered 1000, filtered 0, dead letters 1, lost 1" in agent.once().stdout
    assert receiver.bodies() == rig.input.read_text().replace("bad\n", "").splitlines()
    assert "400" in agent.run("spool", "dead-letters").stdout


def test_many_bad_events_take_no_good_one_with_them(rig):
    receiver = Receiver(rig, lambda _, bodies: (400 if "bad" in bodies else 200, {}, b""))
    append(rig.input, b"bad\n" * 1100 + numbered(0, 1000) + b"bad\n")
    assert "dead letters 1101" in rig.agent(store=receiver.store).once().stdout.replace(",", "")
    assert receiver.bodies() == numbered(0, 1000).decode().splitlines()


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        ((400, {}, b"Client sent an HTTP request to an HTTPS server."), "https://"),
        ((200, {"Content-Type": "text/html"}, b"<h1>Sign in</h1>"), "web page"),
    ],
)
def test_a_wrong_address_is_an_outage(rig, answer, advice):
    append(rig.input, numbered(0, 100))
    agent = rig.agent(store=Receiver(rig, lambda *_: answer).store).start()
    wait_for(lambda: advice in str(agent.status()["problems"]), what=agent.log)
    assert agent.status()["events"]["queued"] == 100


def test_each_of_syslogs_severities_has_its_number(rig):
    receiver = Receiver(rig, lambda *_: (200, {}, b""))
    append(rig.input, "emerg\nalert\ncrit\nerr\nwarning\nnotice\ninfo\ndebug\n")
    rig.agent(tail(interceptors=[{"type": "extract", "pattern": "(?<severity>.+)"}]), receiver.store).once()
    assert [record.severity_number for _, record in receiver.records] == [21, 19, 18, 17, 13, 10, 9, 5]


def test_between_two_agents_over_tls(rig):
    port = free_port()
    central = rig.collector(file("out/{category}"), source=[{"type": "otlp", "listen": port, "tls": True}]).start()
    append(rig.input, numbered(0, 1000))
    tls = {name: f"tls/{name}.pem" for name in ("ca", "cert", "key")}
    rig.agent(tail(category="web"), {"type": "otlp", "url": f"https://localhost:{port}", "tls": tls}).once()
    central.expect(numbered(0, 1000))
    assert central.files()[0].name == "web"
