"""A real FSDP2 job on three CPU ranks. It trains FOLDER/model for a step, and saves it in the ways that trainers do.

usage: python fsdp_trainer.py FOLDER
"""

import datetime
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import PartialState
from accelerate.utils import save_fsdp_model
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import StateDictType, fully_shard
from torch.distributed.tensor import DTensor
from transformers import LlamaForCausalLM

RANKS = 3
IDS = torch.tensor([[1, 5, 12, 3, 7, 0, 11, 2], [1, 4, 4, 9, 6, 10, 8, 2]])
LORA = {
    "r": 2,  # fewer rows than ranks
    "lora_alpha": 5,
    "target_modules": ["q_proj", "v_proj", "down_proj"],
    "rank_pattern": {"down_proj": 4},
    "modules_to_save": ["model.norm"],
    "task_type": "CAUSAL_LM",
}


def train(model, folder):
    """Save what the trained model holds and computes in `folder`, and return its state and its optimizer's."""
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in [*(m for m in model.modules() if type(m).__name__ == "LlamaDecoderLayer"), model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.05)
    model(IDS, labels=IDS, use_cache=False).loss.backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    whole = {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in weights.items()}
    with torch.no_grad():
        logits = model(IDS, use_cache=False).logits
    model.reshard()
    folder.mkdir(exist_ok=True)
    if dist.get_rank() == 0:
        torch.save({"tensors": whole, "ids": IDS, "logits": logits}, folder / "seen.pt")
    return weights, moments


def save_as_trainer(model, folder, **options):
    plugin = SimpleNamespace(fsdp_version=2, state_dict_type=StateDictType.SHARDED_STATE_DICT, state_dict_config=None)
    save_fsdp_model(plugin, SimpleNamespace(process_index=dist.get_rank()), model, folder, **options)


def save_as_verl(weights, moments, folder, source):
    folder.mkdir(parents=True, exist_ok=True)
    for name, state in {"model": weights, "optim": moments, "extra_state": {"rng": torch.get_rng_state()}}.items():
        torch.save(state, folder / f"{name}_world_size_{RANKS}_rank_{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        (folder / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": RANKS}))
        shutil.copytree(source, folder / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))


def run_full(folder, source):
    model = LlamaForCausalLM.from_pretrained(source)
    model.register_parameter("odd", torch.nn.Parameter(torch.arange(2.0)))  # the last rank gets none of it
    model.register_buffer("counter", torch.tensor(7))
    weights, moments = train(model, folder)
    save_as_trainer(model, folder / "trainer")
    dcp.save({"optimizer": moments}, checkpoint_id=folder / "trainer/optimizer_0")
    save_as_trainer(model, folder / "trainer-by-rank", use_dcp=False)
    save_as_verl(weights, moments, folder / "verl/actor", source)
    state = {"app": {"model": weights, "optim": moments}, "step": 1}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "with-optimizer", thread_count=2))
    dcp.save(weights | {"optimizer": moments, "train_state": {"step": torch.tensor(1)}}, checkpoint_id=folder / "flat")
    dcp.save({"model": weights}, checkpoint_id=folder / "no-collectives", use_collectives=False)
    weights = {name: tensor.clone() for name, tensor in weights.items()}  # safetensors takes no tied tensors
    writer = dcp.FileSystemWriter(folder / "safetensors", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"model": weights}, storage_writer=writer)
    dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "hf-shards"), save_distributed=True))
    dcp.save({"policy": weights, "critic": {n: 2 * t for n, t in weights.items()}}, checkpoint_id=folder / "two")


def run_lora(folder, source):
    torch.manual_seed(0)
    model = peft.get_peft_model(LlamaForCausalLM.from_pretrained(source), peft.LoraConfig(**LORA))
    weights, moments = train(model, folder)
    save_as_trainer(model, folder / "adapter-only", adapter_only=True)
    save_as_trainer(model, folder / "with-base")
    save_as_verl(weights, moments, folder / "verl/actor", source)
    if dist.get_rank() == 0:
        model.peft_config["default"].save_pretrained(folder)


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", datetime.timedelta(minutes=5), RANKS, rank)
    PartialState(cpu=True)  # its logger needs one
    run_full(folder / "full", folder / "model")
    run_lora(folder / "lora", folder / "model")
    dist.barrier()


if __name__ == "__main__":  # forked, so that the libraries are imported once
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]).resolve(),), RANKS, start_method="fork")
