"""Runs a plugin's function in an ordinary test, with no agent and no WebAssembly."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from .batch import Attributes, Event, Output, State, spread
from .host import counts

__all__ = ["Record", "bucket", "counts", "run"]


@dataclass
class Record:
    """An event with all its parts. Where one is wanted, a string or bytes will do."""

    body: bytes
    category: str = "default"
    timestamp: int = 0
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


def _event(given: Record | bytes | str) -> Event:
    if not isinstance(given, Record):
        given = Record(given.encode() if isinstance(given, str) else given)
    return Event(given.body, Attributes(given.category, given.timestamp, given.headers))


def run(
    function: Callable[[State, Event, Output], None], config: State, records: Iterable[Record | bytes | str]
) -> list[Record]:
    """What an interceptor makes of some events. What it raises is not caught."""
    results = []
    for event in map(_event, records):
        out = Output([event.body])
        function(config, event, out)
        for body, own in zip(out._bodies, spread([event._attributes] * len(out._bodies), out._changes), strict=True):
            results.append(Record(body, own.category, own.timestamp, dict(own.headers)))
    return results


def bucket(
    function: Callable[[State, Event, int], int], config: State, record: Record | bytes | str, buckets: int
) -> int:
    """The bucket that a bucketer gives an event."""
    return function(config, _event(record), buckets)
