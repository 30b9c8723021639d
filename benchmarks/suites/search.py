from pathlib import Path

from benchmarks.harness import Comparison, Job
from benchmarks.peers.mergekit import recipe_file
from benchmarks.suites.merge import write_recipes


def comparisons(bench):
    """One trial apart from its scoring. Neither side counts its start-up, and both run the model in bfloat16."""
    models = *tuned, base = [bench.model(name) for name in ("subject", "chat", "base")]
    arithmetic = {"merge_method": "task_arithmetic", "base_model": base, "parameters": {"weight": 0.5}}
    recipe = recipe_file(
        bench, "arithmetic", arithmetic | {"models": [{"model": m} for m in tuned], "dtype": "bfloat16"}
    )
    for title, inputs, path in (("task arithmetic", models, recipe), *write_recipes(bench)):
        name = {"task arithmetic": "weight", "SLERP": "t"}.get(title, "density")
        jobs = [Job("weightsmith", bench.module("search_trial", path, name), times_itself=True)]
        if bench.mergekit:
            command = [Path(bench.mergekit).with_name("python"), "benchmarks/peers/merge_and_load.py", path, bench.out]
            jobs.append(Job("mergekit, then from_pretrained", command, "peer", once=True, times_itself=True))
        yield Comparison(f"A search's trial: {title}", jobs, inputs)
