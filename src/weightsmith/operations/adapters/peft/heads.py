"""Adapters that put a classifier on a model that had another head, or none."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.naming.architectures import BARE_MODEL, Architecture
from weightsmith.naming.key_mapping import KeyMapping
from weightsmith.naming.layers import is_numbered
from weightsmith.naming.roles import find_roles
from weightsmith.operations.adapters.peft.config import PeftConfig
from weightsmith.tensors.tensor import Tensor

OTHER_CLS = "OTHER_CLS"  # of images, audio or video, for which PEFT has no task type
CLASSIFYING = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", OTHER_CLS)
USUAL_HEADS = ("classifier", "score", "qa_outputs")  # PEFT saves these unasked
HOW_TO_NAME_A_TASK = (
    'If the head is new, say what it is for in adapter_config.json: "task_type": "SEQ_CLS" or "TOKEN_CLS", or for '
    'images and audio a class, as in "auto_mapping": {"base_model_class": "ViTForImageClassification"}.'
)

_CLASSIFIER = re.compile(r"\w+For\w*Classification(WithTeacher)?")
_LAST_LAYER = re.compile(r"(score|qa_outputs|classifier(\.\d+)?|(classifier|classification_head)\.out_proj)\.weight")


def find_task(config: PeftConfig, base: Checkpoint, saved: Mapping[str, Tensor]) -> str | None:
    """Find the task type; else the task of the class that PEFT records in its place; else that of a saved head."""
    if task_type := config.get("task_type", str, None):
        return str(task_type)
    architecture = Architecture(base.files.config)
    tasks = {name: task for task, name in reversed(list(architecture.classes.items()))}
    recorded, stated = tasks.get(_read_recorded_class(config)), tasks.get(architecture.model_class or "")
    if recorded in CLASSIFYING or not (last := find_last_layer(saved)):
        return recorded
    if find_other_classifier(config, architecture):
        return OTHER_CLS
    if last in base.tensors:
        return stated if stated in CLASSIFYING else recorded
    return _infer_task(last, saved) or recorded


def _infer_task(last: str, saved: Mapping[str, Tensor]) -> str | None:
    """Tell the task by the head. A plain `classifier` of several labels serves both sequences and tokens."""
    if last == "qa_outputs.weight":
        return "QUESTION_ANS"
    if last == "score.weight":
        return "TOKEN_CLS" if "score.bias" in saved else "SEQ_CLS"
    pools = "out_proj" in last or any("pooler." in name or "pre_classifier." in name for name in saved)
    return "SEQ_CLS" if pools or saved[last].shape[0] == 1 else None


def find_last_layer(saved: Mapping[str, Tensor]) -> str | None:
    """Find the weight that has a row for each label."""
    return max((name for name in saved if _LAST_LAYER.fullmatch(name) and len(saved[name].shape) == 2), default=None)


def find_other_classifier(config: PeftConfig, architecture: Architecture) -> str | None:
    """Find a classifier's class that is for none of PEFT's tasks: the recorded one, or else the base's."""
    recorded, bare = _read_recorded_class(config), architecture.classes.get(BARE_MODEL)
    is_related = bare and recorded.startswith(bare.removesuffix("Model") + "For")
    name = recorded if is_related and _CLASSIFIER.fullmatch(recorded) else architecture.model_class or ""
    return name if _CLASSIFIER.fullmatch(name) and name not in architecture.classes.values() else None


def _read_recorded_class(config: PeftConfig) -> str:
    return str(config.get("auto_mapping", dict, {}).get("base_model_class"))


def select_head(saved: Mapping[str, Tensor], task: str | None, architecture: Architecture) -> dict[str, Tensor]:
    if task not in CLASSIFYING:
        return {}
    inside, pooler = f"{architecture.prefix}.", f"{architecture.prefix}.pooler."  # only some heads need a pooler
    names = (name for name in saved if name.startswith(pooler) or not name.startswith(inside))
    outside = {name: saved[name] for name in names if not is_numbered(name) or name.startswith(USUAL_HEADS)}
    per_token = find_roles(outside).resized_axes
    return {name: tensor for name, tensor in outside.items() if name not in per_token}


def list_old_head(base: Checkpoint, mapping: KeyMapping, prefix: str, kept: Collection[str]) -> list[str]:
    """List the tensors that lie beside the bare model, which a new head replaces."""
    beside = [view for name, view in mapping.items() if not name.startswith(f"{prefix}.")]
    if len(beside) < len(mapping):
        return [name for view in beside for name in view.names if name not in kept]
    roles = find_roles(base.tensors)
    return [roles.head] if roles.head and roles.embedding else []


def choose_labels(head: Mapping[str, Tensor], adapter: Checkpoint, base: Checkpoint) -> dict[str, Any]:
    """Take the labels, which PEFT does not save, from a config beside the adapter or from the base's."""
    layers = [head[last]] if (last := find_last_layer(head)) else head.values()
    count = min((tensor.shape[0] for tensor in layers if len(tensor.shape) == 2), default=0)
    saved = adapter.files.config
    settings = {key: saved[key] for key in ("problem_type", "pad_token_id") if saved.get(key) is not None}
    for config in (saved, base.files.config):
        if isinstance(labels := config.get("id2label"), dict) and len(labels) == count:
            return settings | {key: config[key] for key in ("id2label", "label2id") if key in config}
    if not count:
        return settings
    stated = {key: count for key in ("num_labels", "_num_labels") if key in base.files.config}
    labels = {f"LABEL_{index}": index for index in range(count)}
    return settings | stated | {"id2label": {str(index): text for text, index in labels.items()}, "label2id": labels}
