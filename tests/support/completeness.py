"""transformers' own loading report, on the meta device, as the oracle for the check of a result."""

import os
import random
from unittest import mock

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from support.meta_models import build_small, build_variants, copy_json
from weightsmith.naming.loading import predict_loading


def list_saved_tensors(model):
    """Return what `save_pretrained` would store, with no values."""
    left_out = {*model.all_tied_weights_keys, *(model._keys_to_ignore_on_save or ())}
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in left_out}
    return revert_weight_conversion(model, state)


def list_verdicts(name, variants, seed=0):
    """Yield the kind of config, what was done to the model, the verdict on our prediction, and a remark."""
    generator = random.Random(f"{name} {seed}")
    small = build_small(name)
    for settings, model in (small, *build_variants(name, small[0], variants, generator)):
        config = "usual" if model is small[1] else "random"
        tensors = list_saved_tensors(model)
        try:
            intact = _load(model, settings, tensors)
        except Exception:
            continue  # transformers does not load what it would save
        if not (predicted := _predict(settings, tensors)):
            yield config, "intact", "unchecked", ""
            continue
        yield config, "intact", *_judge(predicted, intact)
        if any(intact) or not tensors:
            continue
        chosen = generator.choice(sorted(tensors))
        removed = {key: tensor for key, tensor in tensors.items() if key != chosen}
        grown = tensors | {chosen: torch.empty([2 * size for size in tensors[chosen].shape], device="meta")}
        for change, changed in (("removed", removed), ("reshaped", grown)):
            try:
                reported = _load(model, settings, changed)
            except RuntimeError:  # it cannot fuse the tensors
                reported = set(), {chosen}
            yield config, change, _judge(_predict(settings, changed), reported)[0], chosen


def _predict(settings, tensors):
    return predict_loading({name: tuple(tensor.shape) for name, tensor in tensors.items()}, settings)


@mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
@mock.patch.object(transformers.PreTrainedModel, "_initialize_missing_keys", lambda *_: None)  # slow, even on meta
def _load(model, settings, tensors):
    """Return the missing and the mismatched keys that `from_pretrained` reports."""
    _, info = type(model).from_pretrained(
        None,
        config=model.config_class.from_dict(copy_json(settings)),
        state_dict=dict(tensors),
        device_map="meta",
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    return info["missing_keys"], {name for name, *_ in info["mismatched_keys"]}


def _judge(predicted, reported):
    missing, mismatched = reported
    # A missing expert is a mismatch to transformers, which stacks the others.
    wrong = [] if mismatched else [*set(predicted.missing_keys) - missing, *predicted.mismatched_keys]
    if wrong:
        return "FALSE ALARM", str(wrong[:2])
    if not (missing or mismatched):
        return "rightly silent", ""
    return "caught" if predicted.missing_keys or predicted.mismatched_keys else "missed", str(reported)[:200]
