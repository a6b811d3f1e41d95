"""Gives events with the same first word the same bucket."""

from edge_agent import Event


def assign(config: object, event: Event, buckets: int) -> int:
    key, space, _ = event.body.partition(b" ")
    if not space:
        return 0
    hashed = 0
    for byte in key:
        hashed = (hashed * 31 + byte) % 65521
    return hashed % buckets + 1
