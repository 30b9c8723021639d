"""A trial by way of the disk, in mergekit's environment. Prints the seconds and CPU seconds after the imports.

usage: python merge_and_load.py RECIPE OUT
"""

import sys
import time

sys.path.pop(0)  # this folder has a mergekit.py of its own

import torch
import yaml
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
from transformers import LlamaForCausalLM

recipe, output = sys.argv[1:]
with open(recipe) as file:
    config = MergeConfiguration.model_validate(yaml.safe_load(file))
started = time.perf_counter(), time.process_time()
run_merge(config, output, MergeOptions(write_model_card=False, quiet=True))
model = LlamaForCausalLM.from_pretrained(output, dtype=torch.bfloat16)
for weight in model.parameters():
    weight.view(-1)[::2048].clone()  # the weights may only be mapped so far, so touch each page
print(f"\n{time.perf_counter() - started[0]} {time.process_time() - started[1]}")
