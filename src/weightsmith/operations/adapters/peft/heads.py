"""Adapters that put a classifier on a model that had another head, or none."""

from collections.abc import Collection, Mapping
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.naming.architectures import Architecture
from weightsmith.naming.key_mapping import KeyMapping
from weightsmith.naming.layers import is_numbered
from weightsmith.naming.roles import find_roles
from weightsmith.operations.adapters.peft.config import PeftConfig
from weightsmith.tensors.tensor import Tensor

CLASSIFYING = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
USUAL_HEADS = ("classifier", "score", "qa_outputs")  # PEFT saves these unasked


def find_task(config: PeftConfig, architecture: Architecture) -> str | None:
    """Find the task type, or else the task of the model class that PEFT records in its place."""
    recorded = config.get("auto_mapping", dict, {}).get("base_model_class")
    by_class = (task for task, name in architecture.classes.items() if name == recorded)
    task: str | None = config.get("task_type", str, None) or next(by_class, None)
    return task


def select_head(saved: Mapping[str, Tensor], task: str | None, architecture: Architecture) -> dict[str, Tensor]:
    if task not in CLASSIFYING:
        return {}
    inside, pooler = f"{architecture.prefix}.", f"{architecture.prefix}.pooler."  # only some heads need a pooler
    names = (name for name in saved if name.startswith(pooler) or not name.startswith(inside))
    outside = {name: saved[name] for name in names if not is_numbered(name)}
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
    count = min((tensor.shape[0] for tensor in head.values() if len(tensor.shape) == 2), default=0)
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
