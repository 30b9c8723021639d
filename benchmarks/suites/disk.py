"""As a user meets it: the inputs are not in the page cache, and the output is synced."""

from benchmarks.harness import Comparison, Job
from benchmarks.suites.merge import write_recipes


def list_jobs(bench):
    """Return the inputs and the commands of the jobs that share each floor."""
    subject, chat, base, adapter = map(bench.model, ("subject", "chat", "base", "lora-16"))
    merges = {title: ["merge", recipe] for title, _, recipe in write_recipes(bench)}
    chat_vector = {"Chat vector": ["chat-vector", subject, "--chat", chat, "--base", base]}
    return [
        ([subject, chat, base], chat_vector | {title: merges[title] for title in ("TIES", "DARE-TIES")}),
        ([base, adapter], {"LoRA r=16": ["merge-adapter", adapter, "--base", base]}),
        ([subject, chat], {"SLERP": merges["SLERP"]}),
    ]


def comparisons(bench):
    for inputs, commands in list_jobs(bench):
        jobs = [Job(title, bench.weightsmith(*command, "-o", bench.out)) for title, command in commands.items()]
        yield Comparison(f"Cold: {', '.join(commands)}", [*jobs, bench.floor(*inputs, direct=True)], inputs, True)
