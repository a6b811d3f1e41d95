"""Runs jobs for each program in turn, checks their output, and prints what they cost."""

import argparse
import contextlib
import os
import random
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import chart
import corpus
import features
import latency
import programs
import scale
import services
import storage
import survival
from harness import BINARY, Run
from throughput import JOBS, Job, Result, measure

PROBES = scale.PROBES | {
    probe.__name__: probe
    for probe in [latency.trickle, latency.distance, latency.cores, latency.waiting, features.features, storage.disk]
    + [services.hdfs, services.s3, services.kafka, services.otlp, survival.kills, survival.soak]
}


class Bench:
    def __init__(self, directory: Path, log: Path, repeats: int, with_peers: bool) -> None:
        self.dir, self.log, self.repeats = directory, log, repeats
        self.peers = programs.peers() if with_peers else {}
        self.speeds: dict[str, dict[str, float]] = {}
        self.lines = log.read_bytes().count(b"\n")
        for words in (["init", "ca"], ["issue", "localhost", "--collector", "--ca", "ca", "--out", "tls"]):
            subprocess.run([BINARY, "cert", *words], cwd=directory, check=True, capture_output=True)

    @contextlib.contextmanager
    def run(self) -> Iterator[Run]:
        # Nobody pays for writing out what the one before left in the page cache.
        os.sync()
        run = Run(Path(tempfile.mkdtemp(dir=self.dir)), self.log, self.dir / "tls")
        try:
            yield run
        finally:
            run.end()
        shutil.rmtree(run.dir)

    def compare(self, name: str, job: Job) -> None:
        expected, entrants = job.expected(self.log.read_bytes()), job.ours | (self.peers if job.with_peers else {})
        results: dict[str, list[Result]] = {program: [] for program in entrants}
        for _ in range(self.repeats):
            for program, start in entrants.items():
                with self.run() as run:
                    results[program].append(measure(run, job, start, expected))
        medians = {program: sorted(runs, key=lambda run: run.cpu)[len(runs) // 2] for program, runs in results.items()}
        self.speeds[name] = {program: self.lines / result.cpu for program, result in medians.items()}
        best = min((result.cpu for program, result in medians.items() if program in self.peers), default=None)
        for program, result in medians.items():
            ratio = f"{best / result.cpu:.1f}x" if best and program in job.ours else ""
            print(
                f"{name:<10} {program:<28} {result.cpu:>6.2f} {result.wall:>7.2f} {result.mebibytes:>9.0f} "
                f"{self.lines / result.cpu:>12,.0f} {ratio:>10}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="tests/bench/run", description=__doc__)
    parser.add_argument(
        "jobs", nargs="*", metavar="JOB", help=f"any of {', '.join([*JOBS, *PROBES])}; all but soak by default"
    )
    parser.add_argument("--lines", type=int, default=2_000_000, help="of the generated log")
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="a fresh one by default")
    parser.add_argument("--log", type=Path, help="an access log to use instead of a generated one")
    parser.add_argument("--repeats", type=int, default=3, help="the run with the median CPU time is shown")
    parser.add_argument("--chart", type=Path, help="writes an SVG of the jobs that have peers")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--dir", type=Path, default=Path("target"), help="on the disk that is to be measured")
    options = parser.parse_args()
    if unknown := set(options.jobs) - {*JOBS, *PROBES}:
        parser.error(f"no such job: {', '.join(unknown)}")

    directory = Path(tempfile.mkdtemp(prefix="bench-", dir=options.dir.resolve()))
    log = options.log.resolve() if options.log else directory / "access.log"
    if not options.log:
        corpus.write_access_log(log, options.lines, options.seed)
    # As after a boot. A file that was just written is cached in larger pieces, which count as resident whole.
    with open(BINARY, "rb") as binary:
        os.fsync(binary.fileno())
        os.posix_fadvise(binary.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    bench = Bench(directory, log, options.repeats, not options.no_peers)
    peers = ", ".join(bench.peers) or "none"
    print(f"{bench.lines:,} lines, {log.stat().st_size / 1e6:.0f} MB, seed {options.seed}, peers: {peers}")
    print(
        f"{'job':<10} {'program':<28} {'CPU s':>6} {'wall s':>7} {'peak MiB':>9} {'lines/CPU s':>12} {'/best peer':>10}"
    )
    for name in options.jobs or [name for name in [*JOBS, *PROBES] if name != "soak"]:
        if name in JOBS:
            bench.compare(name, JOBS[name])
        else:
            with bench.run() as run:
                for finding in PROBES[name](run):
                    print(f"{name:<10} {finding}", flush=True)
    if options.chart:
        options.chart.write_text(chart.draw({job: it for job, it in bench.speeds.items() if JOBS[job].with_peers}))
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
