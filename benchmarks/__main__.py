"""Generate the models, then time weightsmith, its peers and the floor side by side."""

import argparse
import importlib
import json
import pkgutil
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import suites
from benchmarks.harness import Bench, compile_kernels, measure

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def table(title: str, rows: list[dict]) -> str:
    lines = [f"\n### {title}\n", "| Job | Time | Each run | CPU time | Peak memory | Ratio |", "|---" * 6 + "|"]
    for row in rows:
        ours = [other["seconds"] for other in rows if other["role"] == "ours"]
        ratio = ""
        if row["role"] == "floor":
            ratio = "ours takes " + ", ".join(f"{seconds / row['seconds']:.2f}x" for seconds in ours)
        elif row["role"] != "ours":
            ratio = "ours is " + ", ".join(f"{row['seconds'] / seconds:.1f}x" for seconds in ours) + " as fast"
        times = f"{row['seconds']:.2f} s | {' '.join(map(str, row['all_seconds']))} | {row['cpu_seconds']:.2f} s"
        lines.append(f"| {row['job']} | {times} | {row['peak_mb']:,.0f} MB | {ratio} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "weightsmith-benchmarks"))
    parser.add_argument("--shape", choices=["tiny", "1b", "8b"], default="1b")
    parser.add_argument("--only", default="", help="comparisons whose title has this regular expression")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", choices=["always", "once", "never"], default="always", help="how often they run")
    parser.add_argument("--mergekit", default=shutil.which("mergekit-yaml"), help="the path of mergekit-yaml")
    parser.add_argument("--axolotl", type=Path, help="a folder that axolotl is installed in, without its dependencies")
    parser.add_argument("--converter", type=Path, help="llama.cpp's source folder, with convert_hf_to_gguf.py")
    parser.add_argument("--baseline", type=Path, help="the src folder of another version, to run our jobs with too")
    parser.add_argument("--compiled", action="store_true", help="skip the untimed runs that compile the kernels")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(options.folder.resolve(), options.shape, options.mergekit, options.axolotl, options.converter)
    for suite in options.suites or SUITES:
        for comparison in importlib.import_module(f"benchmarks.suites.{suite}").comparisons(bench):
            if not re.search(options.only, comparison.title, re.IGNORECASE):
                continue
            comparison.jobs = [
                replace(job, once=job.once or (job.role == "peer" and options.peers == "once"))
                for job in comparison.jobs
                if job.role != "peer" or options.peers != "never"
            ]
            if options.baseline:
                source = {"PYTHONPATH": str(options.baseline.resolve())}
                comparison.jobs += [
                    replace(job, name=f"{job.name}, baseline", role="baseline", environment=job.environment | source)
                    for job in comparison.jobs
                    if job.role == "ours"
                ]
            if not options.compiled:
                compile_kernels(comparison, bench)
            rows = measure(comparison, bench, options.repeats)
            print(table(comparison.title, rows), flush=True)
            with (bench.folder / "results.jsonl").open("a") as results:
                print(json.dumps({"title": comparison.title, "shape": bench.shape, "rows": rows}), file=results)


main()
