"""A tiny model of any architecture, and the verdict on merging an all-linear LoRA into it."""

import re
from contextlib import suppress

import peft
import torch
import transformers
from peft.tuners.lora import LoraLayer, ParamWrapper

import weightsmith as ws
from support.adapters import TOLERANCE, adapted, outputs, relative_error
from support.models import load_model

KINDS = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "classification": "AutoModelForSequenceClassification",
    "image-text": "AutoModelForImageTextToText",
}
MOST_PARAMETERS = 20_000_000
VOCABULARY = 120
RECIPES = ({}, {"fill": True}, {"keep_depth": True}, {"fill": True, "keep_depth": True})

_DECLINED = {"mamba|falcon_h1|nemotron_h": ["out_proj"], "llama4|phimoe": ["router"]}  # PEFT cannot run these
_SIZES = {  # the first pattern that matches a setting's name gives its value
    r"(?!type_)(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"num_kv_shared_layers|num_nextn_predict_layers|mtp_num_\w+": 0,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers|n_shared_experts": 1,
    r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth|num_experts_per_tok|moe_(top_?)?k": 2,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"mamba_d_ssm": 64,
    r"mamba_(n|num)_heads|qk_(no|ro)pe_head_dim|(mamba_d_|mamba_|ssm_)?state(_size)?|mamba_d_head": 8,
    r"(\w+_)?(num|n)_(\w+_)?heads?(_kv)?|(en|de)coder_attention_heads|attention_heads": 4,
    r"qk_head_dim|(q|kv)_lora_rank|(mamba_)?chunk_size": 16,
    r"(\w+_)?head_dim|d_kv|d_head|kv_channels": 8,
    r"rotary_dim": 4,
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size)|d_ff|dff|n_inner|d_inner|hidden_dim": 24,
    r"(\w+_)?(hidden_size|embed_dim|embedding_size|projection_dim)|d_model|n_embd|dim|emb_dim|lru_width": 32,
}


def shrunk(settings, keep_depth=False, fill=False):
    """`fill` also gives sizes to the settings that are None."""
    depth = next((settings[key] for key in ("num_hidden_layers", "num_layers", "depth") if key in settings), None)
    result = {}
    for key, value in settings.items():
        if key == "per_layer_config" and value:
            value = {layer: shrunk(own) for layer, own in value.items()}
        elif isinstance(value, dict) and key not in ("id2label", "label2id"):
            value = shrunk(value, keep_depth, fill)
        elif keep_depth and re.search("layer|depth", key) and "size" not in key:
            pass
        elif isinstance(value, list) and len(value) == depth and not keep_depth:
            value = [value[0], next((other for other in value if other != value[0]), value[0])]
        elif key == "mrope_section":
            value = [2, 1, 1]
        elif re.search("token_(id|index)|_index$", key) and isinstance(value, int | list) and value != []:
            value = [0] if isinstance(value, list) else min(value, VOCABULARY - 1 - len(key))
        elif (type(value) is int and value > 0) or (fill and value is None):
            value = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), value)
        result[key] = value
    if "qk_rope_head_dim" in result and "head_dim" in result:
        result["head_dim"] = result["qk_rope_head_dim"]
    return result


def tiny_model(model_type, kind="AutoModelForCausalLM", recipe=RECIPES[0], **overrides):
    config_class = transformers.CONFIG_MAPPING[model_type]
    settings = shrunk(config_class().to_dict(), **recipe) | overrides
    text = settings.get("text_config") or settings
    if re.search(r"qwen.*(vl|omni|3_5)|glm.*(4v|6v|ocr|image)|paddleocr", model_type):  # defaults that need wide heads
        text["rope_parameters"] = (text.get("rope_parameters") or {}) | {"mrope_section": [2, 1, 1]}
        text["rope_parameters"]["partial_rotary_factor"] = text["partial_rotary_factor"] = 1.0
    if "use_cache" in text:  # two layers need not include one of each kind that a cache expects
        text["use_cache"] = False
    if "pad_token_id" in text and text["pad_token_id"] is None:
        text["pad_token_id"] = 0
    config, auto = config_class.from_dict(settings), getattr(transformers, kind)
    with torch.device("meta"):
        if (size := auto.from_config(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"{size:,} parameters after shrinking")
    torch.manual_seed(0)
    return auto.from_config(config, dtype=torch.float32).eval()


def saved(model_type, kind="AutoModelForCausalLM", **overrides):
    """Biases start at zero, which would hide what is done to them."""
    model = tiny_model(model_type, kind, **overrides)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained("base")
    return load_model("base", kind)


def verdict(model_type, kind):
    """In the working folder. Returns one of these, and a remark.

    match; weights match, where the model does not run on text alone; refused; WRONG; unbuilt, where the oracle fails.
    """
    try:
        model, before = _saved_model(model_type, kind)
        expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        declined = next((names for pattern, names in _DECLINED.items() if re.search(pattern, model_type)), None)
        config = peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", exclude_modules=declined)
        model = adapted(model, config)
        if before is not None:
            _untrain_bypassed_layers(model, _inputs(model))
            unmerged = outputs(model, _inputs(model))
            if not relative_error(outputs(model, _inputs(model)), unmerged, before) < TOLERANCE / 10:
                before = None
        model.save_pretrained("adapter")
        _add_updates(model, expected)
    except Exception as error:
        return "unbuilt", f"{type(error).__name__}: {error}"
    try:
        ws.merge_adapter("base", "adapter").save("merged", sync=False)
    except ws.WeightsmithError as error:
        return "refused", str(error)
    result = getattr(transformers, kind).from_pretrained("merged", dtype=torch.float32).eval()
    # Text alone does not reach a vision tower, nor every expert, so each loaded weight is checked too.
    for name, tensor in result.state_dict().items():
        if not torch.allclose(tensor, expected[name], atol=1e-5, equal_nan=True):
            return "WRONG", name
    if before is None:
        return "weights match", ""
    error = relative_error(outputs(result, _inputs(result)), unmerged, before)
    return "match" if error < TOLERANCE else "WRONG", f"{error:.1e}"


def _saved_model(model_type, kind):
    """By the first recipe that gives a model which runs, with its outputs; or else by the first that gives one."""

    def reloaded(recipe):
        tiny_model(model_type, kind, recipe).save_pretrained("base")
        auto = getattr(transformers, kind)
        model, info = auto.from_pretrained("base", dtype=torch.float32, output_loading_info=True)
        if info["missing_keys"]:
            raise ValueError("transformers does not load what it saved")
        return model.eval()

    built = []
    for recipe in RECIPES:
        with suppress(Exception):
            model = reloaded(recipe)
            built.append(recipe)
            return model, outputs(model, _inputs(model))
    return reloaded((built or RECIPES)[0]), None


def _inputs(model):
    stop = getattr(model.config, "eos_token_id", None)  # classifiers pool at it
    ids = torch.tensor([[13, 14, 15, 16, 17, 13, 15, stop if isinstance(stop, int) else 14]])
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})


def _layers(model):
    return {name: layer for name, layer in model.base_model.model.named_modules() if isinstance(layer, LoraLayer)}


def _untrain_bypassed_layers(model, inputs):
    """Some models read a layer's weight without calling it. Training leaves such a layer's B at zero."""
    layers = [layer for layer in _layers(model).values() if not isinstance(layer, ParamWrapper)]
    for layer in layers:
        layer.get_base_layer().weight.requires_grad_()
    result = model(**inputs)
    (result.logits if "logits" in result else result[0]).sum().backward()
    for layer in layers:
        up = layer.lora_B["default"].weight
        if layer.get_base_layer().weight.grad is not None and up.grad is None:
            up.data.zero_()


@torch.no_grad()
def _add_updates(model, state):
    for name, layer in _layers(model).items():
        key = f"{name.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"
        state[key] += layer.get_delta_weight("default")
