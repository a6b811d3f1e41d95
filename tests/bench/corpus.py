"""Seeded logs to measure with."""

import functools
import json
import random
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

WORDS = ["account", "basket", "catalog", "checkout", "download", "events", "gallery", "inbox", "invoice", "map"]
WORDS += ["offers", "profile", "review", "status", "store", "support", "topic", "track"]
BROWSERS = [
    (
        40,
        "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) "
        "Chrome/{}.0.0.0 Safari/537.36",
    ),
    (20, "Mozilla/5.0 (Linux; Android 14) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/{}.0.0.0 Mobile Safari/537.36"),
    (20, "Mozilla/5.0 (Macintosh; Intel Mac OS X 14.5; rv:{0}.0) Gecko/20100101 Firefox/{0}.0"),
    (20, "Go-http-client/1.{}"),
]
STATUSES = {200: 80, 304: 7, 302: 4, 404: 6, 403: 1, 500: 1, 503: 1}


def access_lines(count: int, seed: int) -> Iterator[str]:
    """The combined format. A few clients and pages make most of the traffic, and each line is unique."""
    chance = random.Random(seed)
    word = functools.partial(chance.choice, WORDS)
    clients = [".".join(str(chance.randint(1, 223)) for _ in range(4)) for _ in range(40_000)]
    shapes = ["/api/{0}/{2}", "/assets/{0}-{2:06x}.js", "/{0}/{1}", "/find/{0}+{1}"]
    pages = [chance.choice(shapes).format(word(), word(), chance.getrandbits(22)) for _ in range(100_000)]
    referers = [chance.choice(["-", f"https://example.org/{word()}/{word()}"]) for _ in range(1000)]
    forms = chance.choices([form for _, form in BROWSERS], [share for share, _ in BROWSERS], k=1500)
    browsers = [form.format(chance.randint(100, 140)) for form in forms]
    statuses = [status for status, share in STATUSES.items() for _ in range(share)]
    methods, draw = ["GET"] * 17 + ["POST", "POST", "PUT"], chance.random
    for number in range(count):
        if number % 1000 == 0:
            stamp = time.strftime("%d/%b/%Y:%H:%M:%S +0000", time.gmtime(1_800_000_000 + number // 1000))
        request = (
            f"{methods[int(draw() * 20)]} {pages[int(draw() ** 2 * 100_000)]}?n={number:08d} HTTP/1.{int(draw() * 2)}"
        )
        yield (
            f'{clients[int(draw() ** 3 * 40_000)]} - - [{stamp}] "{request}" {statuses[int(draw() * 100)]} '
            f'{int(draw() ** 3 * 80_000) + 100} "{referers[int(draw() * 1000)]}" "{browsers[int(draw() * 1500)]}"\n'
        )


def write_access_log(path: Path, count: int, seed: int) -> None:
    with path.open("w") as log:
        log.writelines(access_lines(count, seed))


def filtered(log: bytes) -> bytes:
    """What the filter job must make of a log: no status 200, and no last octet."""
    kept = (line for line in log.splitlines(keepends=True) if b'" 200 ' not in line)
    return b"".join(re.sub(rb"\.\d+ ", b".0 ", line, count=1) for line in kept)


def alike(log: bytes) -> bytes:
    """As many lines, which compress very well."""
    return log[: log.index(b"\n") + 1] * log.count(b"\n")


def traces(lines: Iterator[str], chance: random.Random) -> Iterator[str]:
    for line in lines:
        yield f"{line[:60]} ERROR\njava.lang.IllegalStateException: {chance.choice(WORDS)}\n"
        for _ in range(chance.randint(5, 30)):
            name = chance.choice(WORDS).title()
            yield f"\tat org.example.{chance.choice(WORDS)}.{name}.run({name}.java:{chance.randrange(900)})\n"


def as_json(line: str) -> str:
    client, _, user, stamp, _, method, path, _, status, size, rest = line.strip().split(" ", 10)
    fields = {"client": client, "user": user, "time": stamp[1:], "method": method[1:], "path": path}
    return json.dumps(fields | {"status": int(status), "size": int(size), "rest": rest}) + "\n"


SHAPES: dict[str, Callable[[Iterator[str], random.Random], Iterator[str]]] = {
    "40 B": lambda lines, _: (f"{line[:-1][at : at + 39]:-<39}\n" for line in lines for at in (0, 39, 78)),
    "200 B": lambda lines, _: lines,
    "4 KiB": lambda lines, _: (" ".join(map(str.strip, group)) + "\n" for group in zip(*[lines] * 20, strict=False)),
    "JSON": lambda lines, _: map(as_json, lines),
    "traces": traces,
}


def shaped(shape: str, size: int, seed: int) -> bytes:
    data = bytearray()
    for text in SHAPES[shape](access_lines(size, seed), random.Random(seed)):
        data += text.encode()
        if len(data) >= size:
            break
    return bytes(data)
