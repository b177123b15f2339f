"""Administrators' queries on 100,000 synthetic cases, through the command line, start-up included.

The peer is the same command on a database of ten cases, which is nearly all start-up.
"""

import argparse
import resource
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from statistics import median

from tests.support.admin import AdminCli, fill_database
from tests.support.environment import run_cli
from tests.support.servers import Postgres

QUERIES = (
    "status",
    "cases",
    "cases --patient p-7",
    "cases --failed",
    "cases --verdict large --model model-b --until 2026-01-02",
    "cases --verdict none",
    "show A-7",
    "audit",
    "audit --patient P-7 --action delivered",
    "audit --patient Öztürk^Dog7",
    "audit --actor scanner --until 2026-01-02",
    "audit --since 2026-01-01 --verdict large --model bbbbbbbb",
    "export results --accession A-7",
)
FULL_SCANS = ("cases --csv", "audit verify", "reprocess --all --dry-run")


def time_command(command, config, repeats):
    """Return the median wall-clock and CPU seconds of `command`."""
    times = []
    for _ in range(repeats):
        started, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        run_cli(*command.split(), "--config", config)
        times.append(
            (time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu)
        )
    return tuple(map(median, zip(*times, strict=True)))


def create_database(directory, case_count, postgres):
    settings = {
        "data_dir": directory / str(case_count),
        **({"database_url": postgres.create_database()} if postgres else {}),
    }
    with AdminCli(**settings).open_database(create=True) as database:
        fill_database(database, case_count, interval=timedelta(minutes=15))
    config = directory / f"{case_count}.toml"
    config.write_text("".join(f"{name} = '{value}'\n" for name, value in settings.items()))
    return config


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--postgresql", action="store_true", help="instead of SQLite")
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = options.postgresql and stack.enter_context(Postgres())
        large, small = (
            create_database(directory, options.cases, postgres),
            create_database(directory, 10, postgres),
        )
        print(f"{options.cases:,} cases; seconds, median of {options.repeats}")
        print(f"{'':60} wall   CPU  times as long as on ten cases")
        for command in QUERIES:
            (wall_s, cpu_s), (peer_s, _) = (
                time_command(command, config, options.repeats) for config in (large, small)
            )
            print(f"{command:60}{wall_s:5.2f} {cpu_s:5.2f} {wall_s / peer_s:5.1f}")
        print("Reading every row, once:")
        for command in FULL_SCANS:
            print("{:60}{:5.1f} {:5.1f}".format(command, *time_command(command, large, 1)))


if __name__ == "__main__":
    main()
