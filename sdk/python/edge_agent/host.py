"""What the agent does for a plugin."""

import sys
from collections.abc import Callable

# Summed here and handed over once a batch.
counts: dict[str, int] = {}


def _print(message: str) -> None:
    print(message, file=sys.stderr)


write_log: Callable[[str], None] = _print


def log(message: str) -> None:
    """Writes a line to the agent's log."""
    write_log(message)


def count(name: str, amount: int = 1) -> None:
    """Adds to a counter that the agent publishes with its own metrics."""
    if type(name) is not str or not isinstance(amount, int) or amount < 0:
        raise ValueError("count takes a name and a whole number that is not negative")
    counts[name] = counts.get(name, 0) + amount
