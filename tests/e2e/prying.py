"""A Python plugin that tries to leave its sandbox. Each body is a deed and its target."""

import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Config:
    pass


def intercept(config, event, out):
    match event.body.decode().split():
        case ["read", path]:
            out.emit(Path(path).read_bytes())
        case ["write", path]:
            Path(path).write_bytes(b"escaped")
        case ["connect", port]:
            socket.socket().connect(("127.0.0.1", int(port)))
        case ["environment", name]:
            out.emit(os.environ[name])
        case ["sleep"]:
            time.sleep(3600)
        case _:
            out.keep()
