"""A mixture of three experts. Its floor copies a finished one, which is as many bytes as it reads and writes."""

from benchmarks.harness import Comparison, Job
from benchmarks.peers.mergekit import find_tool, recipe_file


def comparisons(bench):
    models = [bench.model(name) for name in ("base", "chat", "subject")]
    experts = [{"source_model": model, "positive_prompts": [model.name]} for model in models]
    config = recipe_file(bench, "moe", {"base_model": models[0], "gate_mode": "cheap_embed", "experts": experts})
    finished = bench.made("moe", lambda path: bench.weightsmith("moe", config, "-o", path, "--no-sync"))
    ours = Job("weightsmith", bench.weightsmith("moe", config, "-o", bench.out))
    jobs = [ours, bench.floor(finished, direct=True)]
    if tool := find_tool(bench, "moe"):
        jobs.append(Job(tool.name, [tool, config, bench.out], "peer", once=True))
    yield Comparison("Cold: mixture of experts", jobs, [*models, finished], is_cold=True)
