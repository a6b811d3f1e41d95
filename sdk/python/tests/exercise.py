"""Uses all of the SDK. Each body is a command, and every language's version answers alike."""

from dataclasses import dataclass

from edge_agent import Event, Output, count, log


@dataclass
class Config:
    seen: int = 0


def intercept(config: Config, event: Event, out: Output) -> None:
    config.seen += 1
    match event.body:
        case b"drop":
            count("dropped", 2)
        case b"fail":
            out.emit("taken back", headers={"taken": "back"})
            raise ValueError("no good")
        case b"split":
            out.emit("one")
            out.emit(b"two\nlines")
        case b"add":
            out.keep()
            out.emit("added")
        case b"tag":
            out.emit("show", "tagged", -1_000_000_000_000_000_001, {"colour": "grün", "file": None})
        case b"ask":
            out.emit("show")
        case b"show":
            out.emit(f"{event.category} {event.timestamp} {event.headers.get('colour')} {len(event.headers)}")
        case b"seen":
            out.emit(str(config.seen))
        case b"log":
            log("hello from the plugin")
        case b"print":
            print("printed by the plugin")
        case _:
            out.keep()
