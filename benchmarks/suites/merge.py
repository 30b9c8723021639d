from benchmarks.harness import Comparison, Job
from benchmarks.peers.mergekit import mergekit_jobs, recipe_file


def comparisons(bench):
    models = *tuned, base = [bench.model(name) for name in ("subject", "chat", "base")]
    sparse = {"base_model": base, "parameters": {"weight": 0.5, "density": 0.5}}
    for title, inputs, settings in (
        ("SLERP", tuned, {"merge_method": "slerp", "base_model": tuned[0], "parameters": {"t": 0.5}}),
        ("DARE-TIES", models, {"merge_method": "dare_ties", **sparse}),
        ("TIES", models, {"merge_method": "ties", **sparse}),
    ):
        listed = {"models": [{"model": model} for model in tuned], "dtype": "bfloat16"}
        recipe = recipe_file(bench, title.lower(), settings | listed)
        ours, peers = bench.weightsmith("merge", recipe, "-o", bench.out), mergekit_jobs(bench, recipe, once=True)
        yield Comparison(title, [Job("weightsmith", [*ours, "--no-sync"]), bench.floor(*inputs), *peers], inputs)
        yield bench.compare_with_disk(title, ours, inputs)
