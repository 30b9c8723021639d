import sys

from benchmarks.harness import Comparison, Job


def comparisons(bench):
    model = bench.model("base")
    save = bench.made("fsdp", lambda path: bench.module("fsdp_saves", model, path))
    ours = Job("weightsmith", bench.weightsmith("convert", save, "--config", model, "-o", bench.out, "--no-sync"))
    accelerate = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "merge-weights", save, bench.out]
    floor = Job("cp -r", ["cp", "-r", save, bench.out], "floor")
    yield Comparison("From FSDP", [ours, floor, Job("accelerate merge-weights", accelerate, "peer")], [save])
