"""Events, and the loop over a batch. Nothing here needs WebAssembly."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

State = TypeVar("State")

# In the order of the WIT's `change-kind`.
CATEGORY, TIMESTAMP, HEADER, NO_HEADER = range(4)

# The event's index, the kind, the name and the value.
Change = tuple[int, int, bytes, bytes]


@dataclass
class Attributes:
    """All of an event but its body. Most events of a batch share one."""

    category: str
    timestamp: int
    headers: dict[str, str] = field(default_factory=dict)

    def changed(self, kind: int, name: bytes, value: bytes) -> "Attributes":
        own = Attributes(self.category, self.timestamp, dict(self.headers))
        if kind == CATEGORY:
            own.category = value.decode(errors="replace")
        elif kind == TIMESTAMP:
            own.timestamp = int.from_bytes(value, "little", signed=True)
        elif kind == HEADER:
            own.headers[name.decode(errors="replace")] = value.decode(errors="replace")
        else:
            own.headers.pop(name.decode(errors="replace"), None)
        return own


def spread(shared: list[Attributes], changes: list[Change]) -> list[Attributes]:
    """Applies each change to its event's place in the list."""
    for index, kind, name, value in changes:
        shared[index] = shared[index].changed(kind, name, value)
    return shared


class Event:
    """One event. To change it, use the `Output`."""

    __slots__ = ("_attributes", "body")

    def __init__(self, body: bytes, attributes: Attributes) -> None:
        self.body = body
        self._attributes = attributes

    @property
    def text(self) -> str:
        """The body, with U+FFFD for what is not UTF-8."""
        return self.body.decode(errors="replace")

    @property
    def category(self) -> str:
        return self._attributes.category

    @property
    def timestamp(self) -> int:
        """Nanoseconds since 1970."""
        return self._attributes.timestamp

    @property
    def headers(self) -> Mapping[str, str]:
        # A copy, or a write to it would show in the batch's other events.
        return dict(self._attributes.headers)


class Output:
    """Takes the events that replace the current one. If it is given none, the event is dropped."""

    __slots__ = ("_bodies", "_changes", "_failures", "_index", "_input", "_origins")

    def __init__(self, bodies: list[bytes]) -> None:
        self._input = bodies
        self._index = 0
        self._bodies: list[bytes] = []
        self._origins: list[int] = []
        self._changes: list[Change] = []
        self._failures: list[tuple[int, str]] = []

    def keep(
        self, category: str | None = None, timestamp: int | None = None, headers: Mapping[str, str | None] | None = None
    ) -> None:
        """Passes the current event on, with these changes. A header of None is removed."""
        if category is None and timestamp is None and headers is None:
            self._bodies.append(self._input[self._index])
            self._origins.append(self._index)
        else:
            self.emit(self._input[self._index], category, timestamp, headers)

    def emit(
        self,
        body: bytes | str,
        category: str | None = None,
        timestamp: int | None = None,
        headers: Mapping[str, str | None] | None = None,
    ) -> None:
        """Puts out an event with this body, and otherwise as `keep` would."""
        if type(body) is not bytes:
            body = body.encode() if isinstance(body, str) else bytes(memoryview(body))
        # Whatever can raise comes first, so that a plugin that catches it has put out nothing.
        at, changes = len(self._bodies), []
        if category is not None:
            changes.append((at, CATEGORY, b"", str.encode(category)))
        if timestamp is not None:
            changes.append((at, TIMESTAMP, b"", int.to_bytes(timestamp, 8, "little", signed=True)))
        for name, value in headers.items() if headers else ():
            kind, text = (NO_HEADER, b"") if value is None else (HEADER, str.encode(value))
            changes.append((at, kind, str.encode(name), text))
        self._changes += changes
        self._bodies.append(body)
        self._origins.append(self._index)

    def _fail(self, reason: str) -> None:
        """Takes back whatever the failed event put out."""
        while self._origins and self._origins[-1] == self._index:
            self._origins.pop()
            self._bodies.pop()
        while self._changes and self._changes[-1][0] >= len(self._bodies):
            self._changes.pop()
        self._failures.append((self._index, reason))


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def process(
    function: Callable[[State, Event, Output], None], state: State, bodies: list[bytes], attributes: list[Attributes]
) -> Output | None:
    """None means that the batch passes unchanged."""
    out = Output(bodies)
    for out._index, body in enumerate(bodies):
        try:
            function(state, Event(body, attributes[out._index]), out)
        except Exception as error:
            out._fail(describe(error))
    unchanged = not out._changes and out._bodies == bodies and out._origins == list(range(len(bodies)))
    return None if unchanged else out
