"""What componentize-py wraps: the plugin's module behind the WIT's exports."""

import io
import json
import sys
from importlib import import_module
from itertools import accumulate

import wit_world
from componentize_py_types import Err
from wit_world.imports import host as agent
from wit_world.imports import types

from . import host
from .batch import Attributes, Change, Event, describe, process, spread

KINDS = list(types.ChangeKind)


def _valid(text: str) -> str:
    """A lone surrogate cannot cross the boundary."""
    return text.encode(errors="replace").decode()


def _log(message: str) -> None:
    agent.log(agent.Level.INFO, _valid(str(message)))


def _flush_counts() -> None:
    for name, amount in host.counts.items():
        agent.count(_valid(name), min(amount, 2**64 - 1))
    host.counts.clear()


def _unpack(batch: types.Batch) -> tuple[list[bytes], list[Attributes]]:
    data, ends = batch.bodies.data, batch.bodies.ends
    # One call does it, unless a body holds a newline.
    bodies = data.split(b"\n")[:-1]
    if len(bodies) != len(ends):
        bodies = [data[before + 1 : end] for before, end in zip([-1, *ends], ends, strict=False)]
    changes: list[Change] = []
    if batch.changes:
        text, end = batch.changes.text, 0
        for change in batch.changes.entries:
            start, middle, end = end, end + change.name_size, end + change.name_size + change.value_size
            changes.append((change.event, change.kind.value, text[start:middle], text[middle:end]))
    return bodies, spread([Attributes(batch.category, batch.timestamp, dict(batch.headers))] * len(bodies), changes)


plugin = import_module("bucketer" if hasattr(wit_world.WitWorld, "assign") else "interceptor")
# A missing function fails the build here, and not every event later.
function = plugin.assign if plugin.__name__ == "bucketer" else plugin.intercept
state: object = None
# Only now, since the agent is not there while the plugin's module loads.
host.write_log = _log
# The interpreter never exits, so nothing else would flush it.
if isinstance(sys.stdout, io.TextIOWrapper):
    sys.stdout.reconfigure(line_buffering=True)


class WitWorld:
    def configure(self, config: str) -> None:
        global state
        try:
            state = getattr(plugin, "Config", dict)(**json.loads(config))
        except Exception as error:
            raise Err(_valid(str(error) if type(error) is ValueError else describe(error))) from None

    def process(self, batch: types.Batch) -> types.Latin1Output | None:
        out = process(function, state, *_unpack(batch))
        _flush_counts()
        if out is None:
            return None
        ends = list(accumulate([len(body) + 1 for body in out._bodies], initial=-1))[1:]
        entries = [types.Change(at, KINDS[kind], len(name), len(value)) for at, kind, name, value in out._changes]
        return types.Latin1Output(
            b"\n".join([*out._bodies, b""]).decode("latin-1") or None,
            ends or None,
            out._origins or None,
            entries or None,
            b"".join([name + value for _, _, name, value in out._changes]).decode("latin-1") or None,
            [types.Failure(index, _valid(reason)) for index, reason in out._failures] or None,
        )

    def assign(self, batch: types.Batch, buckets: int) -> list[int]:
        try:
            assigned = [function(state, event, buckets) for event in map(Event, *_unpack(batch))]
            if not all(isinstance(bucket, int) and 0 <= bucket <= buckets for bucket in assigned):
                raise ValueError(f"a bucket is a whole number from 0 to {buckets}")
        except Exception as error:
            # This world cannot fail one event. The agent narrows a crash down to it, and quotes this line.
            agent.log(agent.Level.ERROR, _valid(describe(error)))
            raise
        _flush_counts()
        return assigned
