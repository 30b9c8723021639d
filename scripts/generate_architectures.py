"""Write src/weightsmith/naming/architectures.json from the installed transformers.

The table holds what a checkpoint's files do not say about the model in memory, which is what adapters are keyed by.
Run this after raising the version of transformers, and then scripts/sweep_architectures.py.
"""

import importlib
import inspect
import json
import re
import sys
from collections import Counter
from pathlib import Path

import transformers
from transformers import conversion_mapping, core_model_loading
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

TABLE = Path(__file__).parent.parent / "src/weightsmith/naming/architectures.json"
TASKS = {  # by PEFT's task types
    "FEATURE_EXTRACTION": modeling_auto.MODEL_MAPPING_NAMES,
    "CAUSAL_LM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_2_SEQ_LM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_CLS": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "QUESTION_ANS": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
}
PLAIN_RENAMES = (core_model_loading.WeightRenaming, core_model_loading.PrefixChange)
# These set `self._tied_weights_keys` as they are built, so the class does not show the ties. Updates to the modules
# given here are refused.
TIED_WHEN_BUILT = {
    "BarkFineModel": r"input_embeds_layers|lm_heads",
    "DeformableDetrForObjectDetection": r"model\.decoder\.(bbox|class)_embed",
    "IdeficsForVisionText2Text": r"model\.embed_tokens\.additional_embedding|lm_head\.additional_fc",
    "ZambaModel": r"layers\.\d+\.shared_transf",
    "Zamba2Model": r"layers\.\d+\.shared_transformer",
}
HOLDERS = {"BarkModel": r"fine_acoustics\.(input_embeds_layers|lm_heads)"}  # of one of the above
# These only drop ties as they are built, or tie the embedding, whose update is refused where its head is unknown.
HARMLESS_WHEN_BUILT = ("Deberta", "GroundingDino", "MMGroundingDino", "Marian")


def rule(transform):
    found = {"from": transform.source_patterns, "to": transform.target_patterns}
    if type(transform) in PLAIN_RENAMES:
        return found
    if isinstance(transform, core_model_loading.WeightRenaming):
        return found | {"special": type(transform).__name__}
    return found | {"steps": [step(operation) for operation in transform.operations]}


def step(operation):
    name = type(operation).__name__
    if name == "Transpose":  # with check_dims it happens only where the shapes demand it, which the adapter shows
        return ["Fit"] if operation.check_dims else [name, operation.dim0, operation.dim1]
    return [name, operation.dim] if name in ("MergeModulelist", "Concatenate", "Chunk") else [name]


def sets_ties(model):
    assigns = re.search(r"self\._tied_weights_keys( =|\[|\.update)", inspect.getsource(model))
    return bool(assigns) and not model.__name__.startswith(HARMLESS_WHEN_BUILT)


def describe(model_type):
    package = model_type_to_module_name(model_type)
    classes = {task: names[model_type] for task, names in TASKS.items() if model_type in names}
    found = {"classes": {task: name if isinstance(name, str) else name[0] for task, name in classes.items()}}
    ties, prefixes = {}, {}
    for path in sorted(Path(transformers.__file__).parent.glob(f"models/{package}/modeling_*.py")):
        source = path.read_text(encoding="utf-8")
        if layers := sorted(set(re.findall(r"self\.(\w+) = Conv1D\(", source))):
            found["transposed_layers"] = layers
        if "is_transposed=True" in source:
            found["transposed_experts"] = True
        try:
            module = importlib.import_module(f"transformers.models.{package}.{path.stem}")
        except ImportError:
            continue
        for name, model in vars(module).items():
            is_model = isinstance(model, type) and issubclass(model, transformers.PreTrainedModel)
            if is_model and model.__module__ == module.__name__:
                if isinstance(model._tied_weights_keys, dict) and model._tied_weights_keys:
                    ties[name] = model._tied_weights_keys
                if "self._tied_weights_keys" in source and sets_ties(model) and name not in TIED_WHEN_BUILT:
                    sys.exit(f"{name} ties weights as it is built. Add it to TIED_WHEN_BUILT.")
                if name in found["classes"].values():
                    prefixes[name] = model.base_model_prefix
    # A few heads, such as Llama's for question answering, keep an old prefix that the other classes do not have.
    with_head = [name for task, name in found["classes"].items() if task != "FEATURE_EXTRACTION"]
    usual = Counter(prefixes[name] for name in with_head or prefixes if name in prefixes).most_common(1)
    if usual and usual[0][0] != "model":
        found["prefix"] = usual[0][0]
    return found, ties


def main():
    types, ties = {}, {}
    for model_type in sorted(CONFIG_MAPPING_NAMES):
        types[model_type], own = describe(model_type)
        ties |= own
    for name, modules in (TIED_WHEN_BUILT | HOLDERS).items():
        ties[name] = ties.get(name, {}) | {modules: modules}
    mappings = conversion_mapping._build_checkpoint_conversion_mapping()
    rules = {key: [rule(transform) for transform in transforms] for key, transforms in mappings.items()}
    sections = []
    for title, entries in (("types", types), ("ties", ties), ("rules", rules)):
        lines = (f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries))
        sections.append(f'"{title}": {{\n' + ",\n".join(lines) + "\n}")
    text = f'{{"transformers": "{transformers.__version__}",\n' + ",\n".join(sections) + "}\n"
    TABLE.write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
