"""The share of the CPU time that holds the GIL, from py-spy's samples, and what Amdahl's law makes of it.

The thread that takes a file's tiles in order copies nothing, so that time is all of the work that cannot overlap.
usage: python -m benchmarks.serial_share FOLDER
"""

import shutil
import sys
from pathlib import Path

from benchmarks.harness import Bench, Job, run_once
from benchmarks.suites.disk import list_jobs

RATE = 200  # samples per second

bench = Bench(Path(sys.argv[1]).resolve(), "1b", None)
samples = bench.folder / "samples.txt"
spy = ["py-spy", "record", "--gil", "--nonblocking", "--rate", RATE, "--format", "raw", "--output", samples, "--"]
print("| Job | CPU time | Start-up | GIL after it | Share | Speed-up on 16 cores | On 64 |\n" + "|---" * 7 + "|")
for inputs, commands in list_jobs(bench):
    for title, arguments in commands.items():
        command = bench.weightsmith(*arguments, "-o", bench.out)
        total = run_once(Job(title, command), bench, inputs, warm=False).cpu_seconds
        run_once(Job(title, [*spy, *command], statuses=(0, 1)), bench, inputs, warm=False)
        stacks = [line.rsplit(" ", 1) for line in samples.read_text().splitlines()]
        held = sum(int(count) for _, count in stacks) / RATE
        working = (count for stack, count in stacks if "_fill " in stack or "_bootstrap (threading" in stack)
        start_up = held - (serial := sum(map(int, working)) / RATE)
        share = serial / (total - start_up)
        speed_ups = (f"{min(cores, 1 / share):.1f}x" for cores in (16, 64))  # the other threads compute meanwhile
        print(
            f"| {title} | {total:.1f} s | {start_up:.1f} s | {serial:.2f} s | {share:.0%} | {' | '.join(speed_ups)} |"
        )
shutil.rmtree(bench.out, ignore_errors=True)
