from benchmarks.harness import Comparison, Job
from benchmarks.peers.mergekit import mergekit_jobs, recipe_file


def write_recipes(bench):
    """Yield each method's title, inputs and recipe."""
    models = *tuned, base = [bench.model(name) for name in ("subject", "chat", "base")]
    sparse = {"base_model": base, "parameters": {"weight": 0.5, "density": 0.5}}
    for title, inputs, settings in (
        ("SLERP", tuned, {"merge_method": "slerp", "base_model": tuned[0], "parameters": {"t": 0.5}}),
        ("DARE-TIES", models, {"merge_method": "dare_ties", **sparse}),
        ("TIES", models, {"merge_method": "ties", **sparse}),
    ):
        listed = {"models": [{"model": model} for model in tuned], "dtype": "bfloat16"}
        yield title, inputs, recipe_file(bench, title.lower(), settings | listed)


def comparisons(bench):
    for title, inputs, recipe in write_recipes(bench):
        ours = Job("weightsmith", bench.weightsmith("merge", recipe, "-o", bench.out, "--no-sync"))
        yield Comparison(title, [ours, bench.floor(*inputs), *mergekit_jobs(bench, recipe, once=True)], inputs)
