from benchmarks.harness import Comparison, Job
from benchmarks.peers.mergekit import mergekit_jobs, recipe_file


def comparisons(bench):
    def ours(*arguments):
        return Job("weightsmith", bench.weightsmith(*arguments, "-o", bench.out, "--no-sync"))

    models = [bench.model(name) for name in ("subject", "chat", "base")]
    listed = [{"model": model, "parameters": {"weight": 1.0}} for model in models]
    recipe = recipe_file(bench, "average", {"merge_method": "linear", "models": listed, "dtype": "bfloat16"})
    jobs = [ours("average", *models), bench.floor(*models), *mergekit_jobs(bench, recipe)]
    yield Comparison("Average of three", jobs, models)

    base = models[-1]
    yield Comparison("Repeat a layer", [ours("edit", base, "--layers", "0,0-"), bench.floor(base)], [base])

    adapters = [bench.model(name) for name in ("lora-16", "lora-128")]
    for title, rank in (("Stack two LoRAs", []), ("Shrink two LoRAs to rank 16", [16])):
        peer = Job(
            "PEFT add_weighted_adapter",
            bench.module("peers.peft_combine", base, *adapters, bench.out, *rank),
            "peer",
            once=bool(rank),
        )
        job = ours("combine-adapters", *adapters, *(["--rank", *rank] if rank else []))
        yield Comparison(title, [job, bench.floor(*adapters), peer], [base, *adapters])
