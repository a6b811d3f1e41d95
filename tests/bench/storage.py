"""What the disk alone allows, with no agent."""

import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from harness import Run, size_of

SEGMENT, COMMIT = 64 << 20, 1 << 20


def write_segments(path: Path, size: int, recycle: bool) -> tuple[float, float]:
    """CPU and wall seconds for writing as the spool does."""
    commit, cpu, began = os.urandom(COMMIT), time.process_time(), time.monotonic()
    for _ in range(0, size, SEGMENT):
        if not recycle:
            path.unlink(missing_ok=True)
        segment = os.open(path, os.O_WRONLY | os.O_CREAT)
        for offset in range(0, SEGMENT, COMMIT):
            os.pwrite(segment, commit, offset)
            os.fdatasync(segment)
            os.posix_fadvise(segment, offset, COMMIT, os.POSIX_FADV_DONTNEED)
        os.close(segment)
    return time.process_time() - cpu, time.monotonic() - began


def disk(run: Run) -> Iterator[str]:
    for recycle, title in [(False, "fresh"), (True, "recycled")]:
        turns = [write_segments(run.dir / "segment", size_of(run.input), recycle) for _ in range(3)]
        cpu, wall = map(statistics.median, zip(*turns, strict=True))
        yield f"the log's size in {title} segments: {cpu:.2f} CPU s, {wall:.2f} s"
