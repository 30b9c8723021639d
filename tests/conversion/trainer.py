"""One rank of a real DeepSpeed job on the CPU. It runs the jobs of a JSON file, and saves what it saw beside each.

usage: python trainer.py JOBS.json RENDEZVOUS_URL
"""

import copy
import datetime
import json
import os
import sys
from pathlib import Path

import deepspeed
import peft
import torch
import torch.distributed as dist
import transformers
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.mpt import modeling_mpt as mpt

IDS = torch.tensor([[1, 5, 12, 3, 7, 0, 11, 2], [1, 4, 4, 9, 6, 10, 8, 2]])
FUTURE = torch.ones(8, 8, dtype=torch.bool).triu(1)[None, None]


class AllReduce(torch.autograd.Function):
    """Of the values or of the gradients: the two halves of Megatron's scheme."""

    @staticmethod
    def forward(context, values, of_gradients):
        context.of_gradients, values = of_gradients, values.clone()
        if not of_gradients:
            dist.all_reduce(values)
        return values

    @staticmethod
    def backward(context, gradients):
        gradients = gradients.clone()
        if context.of_gradients:
            dist.all_reduce(gradients)
        return gradients, None


class Ranks:
    """With tp above 1, all the job's ranks form one tensor-parallel group."""

    def __init__(self, tp):
        self.count, self.own = tp, dist.get_rank() % tp

    def enter(self, values):
        return AllReduce.apply(values, True) if self.count > 1 else values

    def leave(self, values):
        return AllReduce.apply(values, False) if self.count > 1 else values

    def between(self, norm, projection):
        norm.register_forward_hook(lambda _module, _inputs, output: self.enter(output))
        projection.register_forward_hook(lambda _module, _inputs, output: self.leave(output))


class Vocabulary(nn.Embedding):
    """A rank's rows: an embedding for ids, and a head for hidden states."""

    def __init__(self, config, ranks):
        super().__init__(-(-config.vocab_size // ranks.count), config.hidden_size)
        self.ranks, self.size = ranks, config.vocab_size

    def forward(self, values):
        rows, ranks = self.num_embeddings, self.ranks
        if values.is_floating_point():
            others = (ranks.own * rows, (ranks.count - ranks.own - 1) * rows)
            return ranks.leave(nn.functional.pad(ranks.enter(values) @ self.weight.T, others))[..., : self.size]
        return ranks.leave(super().forward(values % rows) * (values // rows == ranks.own)[..., None])


class Named(nn.Module):
    def __init__(self, name, make):
        super().__init__()
        self.add_module(name, make())

    def forward(self, values):
        return next(self.children())(values)


class MptBlock(mpt.MptBlock):
    def __init__(self, config, index, ranks):
        super().__init__(config, index)
        hidden, share = config.d_model, config.d_model // ranks.count
        self.attn.n_heads //= ranks.count
        self.attn.Wqkv, self.attn.out_proj = nn.Linear(hidden, 3 * share, False), nn.Linear(share, hidden, False)
        self.ffn.up_proj, self.ffn.down_proj = nn.Linear(hidden, 4 * share, False), nn.Linear(4 * share, hidden, False)
        self.alibi = mpt.build_mpt_alibi_tensor(config.n_heads, IDS.shape[1]).chunk(ranks.count)[ranks.own]
        ranks.between(self.norm_1, self.attn.out_proj)
        ranks.between(self.norm_2, self.ffn.down_proj)

    def forward(self, hidden):
        return super().forward(hidden, self.alibi.to(hidden.dtype), FUTURE)[0]


class LlamaBlock(llama.LlamaDecoderLayer):
    def __init__(self, config, index, ranks):
        config = copy.deepcopy(config)
        config._attn_implementation = "eager"
        for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
            setattr(config, key, getattr(config, key) // ranks.count)
        super().__init__(config, index)
        self.rotary = llama.LlamaRotaryEmbedding(config)
        ranks.between(self.input_layernorm, self.self_attn.o_proj)
        ranks.between(self.post_attention_layernorm, self.mlp.down_proj)

    def forward(self, hidden):
        angles = self.rotary(hidden, torch.arange(IDS.shape[1])[None])
        return super().forward(hidden, attention_mask=FUTURE * -1e30, position_embeddings=angles)


def layers_of(config, ranks):
    def blocks(kind):
        return [LayerSpec(kind, config, index, ranks) for index in range(config.num_hidden_layers)]

    if config.model_type == "llama":
        norm = LayerSpec(llama.LlamaRMSNorm, config.hidden_size, config.rms_norm_eps)
        return [LayerSpec(Vocabulary, config, ranks), *blocks(LlamaBlock), norm, LayerSpec(Vocabulary, config, ranks)]
    end = TiedLayerSpec("wte", Named, "wte", lambda: Vocabulary(config, ranks), tied_weight_attr="wte.weight")
    norm = LayerSpec(Named, "norm_f", lambda: nn.LayerNorm(config.d_model, config.layer_norm_epsilon, bias=False))
    return [end, *blocks(MptBlock), norm, end]


def loss(logits, ids):
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def pipeline(folder, pp, tp, load):
    layers = layers_of(transformers.AutoConfig.from_pretrained(folder / "start"), Ranks(tp))
    # These two ways to build it give the two styles of file name.
    shape = {"topology": PipeModelDataParallelTopology(pp, tp, 1)} if tp > 1 else {"num_stages": pp}
    module = PipelineModule(layers, loss_fn=loss, partition_method="uniform", **shape)
    config = {
        "train_micro_batch_size_per_gpu": len(IDS),
        "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False},
    }
    engine, *_ = deepspeed.initialize(model=module, model_parameters=list(module.parameters()), config=config)
    path, _ = engine.load_checkpoint(str(folder / "start"), **load)
    assert path
    _, loaded = engine.eval_batch(iter([(IDS, IDS)]), return_logits=True)
    engine.train_batch(iter([(IDS, IDS)]))
    _, trained = engine.eval_batch(iter([(IDS, IDS)]), return_logits=True)
    engine.save_checkpoint(str(folder / "save"))
    return {"ids": IDS, "loaded": loaded, "trained": trained}


def zero(folder, stage, bf16, exclude_frozen=False, frozen=("model.norm.",), config_file=False, lora=False):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    if lora:
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", modules_to_save=["model.norm"])
        model = peft.get_peft_model(model, settings)
        settings.save_pretrained(folder)
    else:
        model.register_parameter("odd", nn.Parameter(torch.arange(7.0)))  # two ranks cannot share it evenly
        model.register_buffer("counter", torch.arange(3))
        model.register_buffer("scale", torch.full([2], 0.3))
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not name.startswith(tuple(frozen)))
    groups = [{"params": [p for p in model.parameters() if p.requires_grad and p.ndim == axes]} for axes in (2, 1)]
    buckets = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000, "sub_group_size": 2000}
    config = {
        "train_micro_batch_size_per_gpu": len(IDS),
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage, **buckets},
    }
    if config_file:  # the save then holds only its path
        path = folder / f"{dist.get_rank()}.json"
        path.write_text(json.dumps(config))
        config = str(path)
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, 0.01), config=config)
    engine.backward(engine(IDS, labels=IDS, use_cache=False).loss)
    engine.step()
    engine.save_checkpoint(str(folder / "save"), exclude_frozen_parameters=exclude_frozen)
    dist.barrier()
    if lora:
        with torch.no_grad():
            return {"ids": IDS, "logits": engine(IDS, use_cache=False).logits}
    return get_fp32_state_dict_from_zero_checkpoint(str(folder / "save")) if stage else engine.module.state_dict()


if __name__ == "__main__":
    jobs, rank, world = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles a C++ extension
    dist.init_process_group("gloo", sys.argv[2], datetime.timedelta(minutes=5), world, rank)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    for name, job in json.loads(jobs.read_text()).items():
        seen = (zero if "stage" in job else pipeline)(jobs.parent / name, **job)
        if rank == world - 1:  # the last stage has the logits
            torch.save(seen, jobs.parent / name / "seen.pt")
        dist.barrier()
