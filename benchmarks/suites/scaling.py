"""How memory grows with the number of models, and time with the length of a chain. Both use the small shape."""

import json
from dataclasses import replace

from benchmarks.harness import Comparison, Job


def comparisons(bench):
    bench = replace(bench, shape="small")
    models = [bench.model(f"model{number}") for number in range(50)]
    names = [model.name for model in models]
    average = "calc", f"({'+'.join(names)})/50", *(f"{model.name}={model}" for model in models)
    jobs = [Job("weightsmith", bench.weightsmith(*average, "-o", bench.out, "--threads", 8))]
    yield Comparison("An average of 50 models on 8 threads", jobs, models, is_cold=True)
    jobs = [
        Job(
            f"{length} merges",
            bench.weightsmith("merge", write_chain(bench, models, length), "-o", bench.out, "--no-sync"),
        )
        for length in (2, 8)
    ]
    yield Comparison("Chained TIES", jobs, [bench.model("base"), *models[:9]])


def write_chain(bench, models, length):
    """Write a recipe in which each step merges the step before it with one more model."""
    shared = {"merge_method": "ties", "base_model": bench.model("base"), "parameters": {"weight": 0.5, "density": 0.5}}
    steps = [
        shared | {"models": [{"model": f"step{step - 1}" if step else models[0]}, {"model": models[step + 1]}]}
        for step in range(length)
    ]
    steps = [*(step | {"name": f"step{number}"} for number, step in enumerate(steps[:-1])), steps[-1]]
    (path := bench.folder / f"chain-{length}.yml").write_text("\n---\n".join(json.dumps(s, default=str) for s in steps))
    return path
