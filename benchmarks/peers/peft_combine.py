"""The usual way: load the base and both adapters, and let PEFT combine them. usage: BASE ADAPTER ADAPTER OUT [RANK]"""

import sys

from peft import PeftModel
from transformers import AutoModelForCausalLM

base, first, second, output, *rank = sys.argv[1:]
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype="auto"), first, "first")
model.load_adapter(second, "second")
how = (
    {"combination_type": "svd", "svd_rank": int(rank[0]), "svd_full_matrices": False}
    if rank
    else {"combination_type": "cat"}
)
model.add_weighted_adapter(["first", "second"], [1.0, 1.0], "both", **how)
model.save_pretrained(output, selected_adapters=["both"])
