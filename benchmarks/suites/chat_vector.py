from benchmarks.harness import Comparison, Job
from benchmarks.peers.mergekit import mergekit_jobs, recipe_file


def comparisons(bench):
    models = subject, chat, base = [bench.model(name) for name in ("subject", "chat", "base")]
    ours = bench.weightsmith("chat-vector", subject, "--chat", chat, "--base", base, "-o", bench.out)
    tuned = [{"model": model, "parameters": {"weight": 1.0}} for model in (subject, chat)]
    recipe = {"merge_method": "task_arithmetic", "base_model": base, "models": tuned, "dtype": "bfloat16"}
    peers = mergekit_jobs(bench, recipe_file(bench, "chat-vector", recipe))
    yield Comparison("Chat vector", [Job("weightsmith", [*ours, "--no-sync"]), bench.floor(*models), *peers], models)
