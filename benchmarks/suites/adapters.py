from benchmarks.harness import Comparison, Job

ADAPTERS = {"lora-16": "LoRA r=16", "dora-16": "DoRA r=16", "lora-128": "LoRA r=128"}


def comparisons(bench):
    base = bench.model("base")
    for name, title in ADAPTERS.items():
        inputs = [base, adapter := bench.model(name)]
        ours = bench.weightsmith("merge-adapter", adapter, "--base", base, "-o", bench.out)
        peers = {"PEFT merge_and_unload": "peft_merge"}
        if name == "lora-16":
            peers["torch, shard by shard"] = "lora_by_shard"
        jobs = [Job(peer, bench.module(f"peers.{file}", *inputs, bench.out), "peer") for peer, file in peers.items()]
        if name == "lora-16" and bench.axolotl:
            jobs.append(Job("axolotl", bench.module("peers.axolotl_merge", bench.axolotl, *inputs, bench.out), "peer"))
        yield Comparison(title, [Job("weightsmith", [*ours, "--no-sync"]), bench.floor(*inputs), *jobs], inputs)
