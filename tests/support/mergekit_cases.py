"""The recipes on which we are compared with the real mergekit, their inputs, and how to run it on them."""

import os
import subprocess
from pathlib import Path

import yaml

from support import FIXTURES
from support.merging import (
    DETERMINISTIC,
    UNTIDY,
    recipe_of,
    write_architecture,
    write_family,
    write_recipe,
    write_tuned,
)
from support.models import TEMPLATE, WORDS, load_model, load_tokenizer, read_tensors, write_json, write_tensors

STORED = FIXTURES / "mergekit"

# One process for all recipes, since mergekit takes long to import.
RUNNER = """
import sys, traceback
from importlib.metadata import entry_points
from pathlib import Path
tools = {name: entry_points(group="console_scripts")[f"mergekit-{name}"].load() for name in ("yaml", "multi")}
for name in sys.argv[1:]:
    options = ["--no-write-model-card", "--quiet", "--lora-merge-cache", "lora-cache"]
    multi = ["--out-path", f"theirs/{name}", "--intermediate-dir", "between"]
    try:
        tool, arguments = (tools["multi"], multi) if name == "multi" else (tools["yaml"], [f"theirs/{name}"])
        tool([f"{name}.yml", *arguments, *options], standalone_mode=False)
    except Exception:
        Path(f"{name}.error").write_text(traceback.format_exc())
"""

LANGUAGE = {
    "gradients-and-filters": """
        merge_method: slerp
        base_model: base
        slices:
        - sources: [{model: base, layer_range: [0, 4]}, {model: a, layer_range: [0, 4]}]
        parameters:
          t: [{filter: self_attn, value: [0, 0.5, 0.3, 0.7, 1]}, {filter: mlp, value: [1, 0.2]}, {value: [0.4, 0.9]}]
    """,
    "precedence": """
        merge_method: ties
        base_model: base
        slices:
        - sources:
          - {model: base, layer_range: [0, 3]}
          - {model: a, layer_range: [1, 4], parameters: {weight: [{filter: layers.2., value: 2}], lambda: 5}}
          - {model: b, layer_range: [0, 3], parameters: {density: [0.2, 0.6]}}
          parameters: {weight: [0.3, 0.6], lambda: [{filter: layers.1., value: 0.5}]}
        - sources: [{model: base, layer_range: [1, 2]}, {model: c, layer_range: [3, 4]}]
          parameters: {density: [0.25, 0.5]}
        - sources: [{model: base, layer_range: [2, 4]}]
        - sources: [{model: b, layer_range: [0, 1]}, {model: c, layer_range: [0, 1]}]
          base_model: b
        parameters: {weight: 0.9, density: 0.4, normalize: false}
    """,
    "stack": """
        merge_method: passthrough
        slices:
        - sources: [{model: a, layer_range: [0, 3]}]
        - sources: [{model: b, layer_range: [1, 4], parameters: {scale: [{filter: o_proj, value: 0}, {value: 1}]}}]
    """,
    "base-joins-linear": recipe_of("linear", {"a": {}, "b": {"weight": 3}}, "base", weight=[1, 2]),
    "adapter": recipe_of("ties", {"base+lora": {}, "a+lora": {}}, "base", weight=1, density=0.6),
    "adapter-alone": recipe_of("task_arithmetic", {"a+lora": {}}, "a+lora"),
    "untidy": UNTIDY,
    "out_dtype": recipe_of("linear", {"a": {}, "b": {}}, weight=1) | {"out_dtype": "bfloat16"},
    "tied": recipe_of("slerp", {"tied-a": {}}, "tied-base", t=0.4),
    "half-tied": recipe_of("slerp", {"tied-a": {}}, "base", t=0.4),
    "tied-stack": """
        merge_method: passthrough
        slices:
        - sources: [{model: tied-base, layer_range: [0, 2]}]
        - sources: [{model: tied-a, layer_range: [1, 4]}]
    """,
    "mixtral": recipe_of("ties", {"mixtral-a": {}, "mixtral-b": {}}, "mixtral", density=0.4)
    | {"parameters": {"density": 0.4, "weight": [{"filter": "mlp", "value": 2}, {"value": 1}], "normalize": False}},
    "qwen3_moe": recipe_of("slerp", {"qwen3_moe-a": {}}, "qwen3_moe", t=[0.2, 0.7]),
    "vision": recipe_of("slerp", {"gemma3-a": {}}, "gemma3", t=[0.2, 0.7]),
    "modules": """
        merge_method: linear
        modules:
          text_decoder:
            slices:
            - sources: [{model: gemma3, layer_range: [0, 2]}, {model: gemma3-a, layer_range: [1, 3]}]
            - sources: [{model: gemma3-a, layer_range: [2, 3]}]
          vision_tower:
            models: [{model: gemma3, parameters: {weight: [0.1, 3]}}, {model: gemma3-a}]
            parameters: {weight: 2}
          multi_modal_projector:
            models: [{model: gemma3-a}]
        parameters: {weight: 1}
    """,
    "multi": [
        recipe_of("ties", {"a": {}, "b": {}}, "base", weight=1, density=0.5) | {"name": "first"},
        recipe_of("slerp", {"c": {}}, "first", t=0.4),
    ],
}
_MIXED = recipe_of("linear", {"base": {}, "chat": {"weight": 2}, "more": {}, "other": {}}, "base", weight=1)
_TOKENS = {
    "<im_start>": {"source": "more"},
    "a": {"source": "chat", "force": True},
    "<new>": {"source": {"kind": "model_token", "model": "other", "token": "b"}},
    "b": {"source": {"kind": "model_token", "model": "chat", "token_id": 3}, "force": True},
}
TOKENIZERS = {
    "union": _MIXED | {"tokenizer_source": "union"},
    "tokenizer-base": _MIXED | {"tokenizer_source": "base"},
    "tokenizer-model": _MIXED | {"tokenizer": {"source": "more", "pad_to_multiple_of": 16}},
    "tokens": _MIXED | {"tokenizer": {"tokens": _TOKENS}},
    "union-ties": _MIXED | {"merge_method": "ties", "tokenizer": {"source": "union"}},
}
TEMPLATES = {
    name: _MIXED | {"tokenizer_source": "union", "chat_template": name.replace("literal", TEMPLATE + "!")}
    for name in ("auto", "alpaca", "chatml", "exaone", "llama3", "mistral", "literal")
}
RECIPES = DETERMINISTIC | LANGUAGE | TOKENIZERS | TEMPLATES


def write_inputs():
    import peft
    import transformers

    write_family()
    write_tuned("tied-base", 0, tied=True)
    write_tuned("tied-a", 1, tied=True)
    write_tuned("chat", 4, added=("<im_start>", "<im_end>"), template=TEMPLATE)
    write_tuned("more", 5, words=(*WORDS[:3], *"bacde"), added=("<tool>", "<im_start>"))
    write_tuned("other", 6, words=(*WORDS, "f"))
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(load_model("base"), config).save_pretrained("lora")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 3}
    text = sizes | {"vocab_size": 32, "num_key_value_heads": 1, "head_dim": 8}
    experts = {"num_local_experts": 3, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    for kind in ("mixtral", "qwen3_moe"):
        config = transformers.AutoConfig.for_model(kind, **text, **experts)
        write_architecture(config, "AutoModelForCausalLM", [kind, f"{kind}-a", f"{kind}-b"])
    vision = sizes | {"image_size": 8, "patch_size": 4, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    write_architecture(config, "AutoModelForImageTextToText", ["gemma3", "gemma3-a"])
    for name in ("gemma3", "gemma3-a"):  # mergekit knows only the names that the released models have
        tensors = read_tensors(name).items()
        write_tensors(name, {key.replace("vision_tower.", "vision_tower.vision_model."): t for key, t in tensors})


def write_recipes():
    for name, recipe in RECIPES.items():
        documents = [yaml.safe_load(recipe)] if isinstance(recipe, str) else recipe
        documents = documents if isinstance(documents, list) else [documents]
        write_recipe(yaml.safe_dump_all([own | {"dtype": "float32"} for own in documents]), f"{name}.yml")


def render_chats(output):
    turns = [{"role": role, "content": f"{role} text"} for role in ("system", "user", "assistant", "user")]
    render = load_tokenizer(output).apply_chat_template
    cases = ((turns, True), (turns[1:], True), (turns[1:3], False))
    return [render(chat, tokenize=False, add_generation_prompt=prompt) for chat, prompt in cases]


def run_mergekit(python):
    """On the recipes in the working folder. Its models, and the chats that its templates give, go to theirs/."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
    subprocess.run([python, "-c", RUNNER, *RECIPES], check=True, env=environment)
    errors = {path.stem: path.read_text() for path in Path().glob("*.error")}
    assert not errors, errors
    write_json("theirs/chats.json", {name: render_chats(f"theirs/{name}") for name in TEMPLATES})
