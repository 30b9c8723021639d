"""Adapters written by PEFT, and the contract: our merged model computes what PEFT's unmerged one does."""

import copy

import peft
import torch

import weightsmith as ws
from support.models import load_model, write_json, write_tensors

TOLERANCE = 1e-3  # of the adapter's own effect


def lora(targets="all-linear", **options):
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 7, "target_modules": copy.copy(targets)} | options)


def adapted(model, config, seed=0):
    """As after training: every trainable tensor has moved, so none is still zero or one."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def inputs_for(model):
    ids = torch.tensor([[3, 4, 5, 6, 7, 3, 5, 4]])
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})


@torch.no_grad()
def outputs(model, inputs=None):
    result = model(**(inputs or inputs_for(model)))
    return result.logits if "logits" in result else result[0]


def merged(kind="AutoModelForCausalLM", adapter="adapter", base="base", device="cpu", quietly=False, **options):
    report = ws.merge_adapter(base, adapter, **options).save("merged", sync=False, overwrite=True, device=device)
    assert not (quietly and report.warnings)
    return load_model("merged", kind)


def relative_error(actual, expected, before=None):
    """Without a comparable model before, such as with a new head, the effect is the whole output."""
    assert actual.shape == expected.shape
    effect = expected if before is None or before.shape != expected.shape else expected - before
    assert effect.norm() > 0
    return float((actual - expected).norm() / effect.norm())


def assert_contract(model, config, kind="AutoModelForCausalLM", inputs=None, device="cpu", quietly=False, **saving):
    """`model` was loaded from the folder `base`. Returns the merged model."""
    before = outputs(model.eval(), inputs)
    model = adapted(model, config)
    model.save_pretrained("adapter", **saving)
    result = merged(kind, device=device, quietly=quietly)
    assert relative_error(outputs(result, inputs), outputs(model, inputs), before) < TOLERANCE
    return result


def write_lora(folder, shapes, seed=0, rank=2, extra=None, **config):
    """By hand, for modules of these weight shapes. Returns each module's update in float64."""
    generator, tensors, updates = torch.Generator().manual_seed(seed), {}, {}
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 3 * rank} | config
    for module, (rows, columns) in shapes.items():
        down, up = (0.1 * torch.randn(shape, generator=generator) for shape in ((rank, columns), (rows, rank)))
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        updates[module] = 3 * up.double() @ down.double()
    tensors = {f"base_model.model.{name}": t for name, t in (tensors | (extra or {})).items() if t is not None}
    write_tensors(folder, tensors, "adapter_model.safetensors")
    write_json(f"{folder}/adapter_config.json", config)
    return updates
