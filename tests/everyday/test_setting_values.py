"""The values that `edit --set` lets through, against what transformers takes."""

import json

import pytest
import transformers

from support.cli import cli, refused, succeeds
from support.models import edit_json, read_json, write_llama
from weightsmith.operations.editing.choices import ACTIVATIONS, ROPE_TYPES

STATED = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "sliding_window": 4, "pad_token_id": 0}


def test_no_null_that_transformers_rejects_is_written_quietly():
    write_llama("base", config=STATED)
    rejected = []
    for key in transformers.LlamaConfig().to_dict():
        try:
            transformers.LlamaConfig(**{key: None})
        except Exception:
            rejected.append(key)
    assert "max_position_embeddings" in rejected
    for key in rejected:
        assert cli("edit", "base", "--set", f"{key}=null", "-o", "out", "--dry-run").status == 2, key


@pytest.mark.parametrize("key", STATED)
def test_null_switches_an_optional_setting_off(key):
    write_llama("base", config=STATED)
    assert not succeeds("edit", "base", "--set", f"{key}=null", "-o", "out", "--no-sync").err
    assert read_json("out/config.json")[key] is None
    transformers.AutoConfig.from_pretrained("out")


def test_other_nulls_depend_on_the_key_and_the_file():
    write_llama("base", config={"rope_theta": 1e4, "residual_multiplier": 1.0, "vision_config": {"hidden_size": 8}})
    edit_json("base/generation_config.json", use_cache=True)
    for key in ("rope_theta", "vision_config.hidden_size"):
        assert f"{key} cannot be null" in refused("edit", "base", "--set", f"{key}=null", "-o", "out")
    command = "edit", "base", "-o", "out", "--dry-run", "--set"
    assert "the result loads: residual_multiplier" in succeeds(*command, "residual_multiplier=null").err
    assert not succeeds(*command, "generation_config.use_cache=null").err


def test_layers_that_slide_keep_their_window():
    write_llama("base", config={"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]})
    command = "edit", "base", "-o", "out", "--set", "sliding_window=null"
    assert "needs a window" in refused(*command)
    succeeds(*command, "--set", 'layer_types=["full_attention", "full_attention"]', "--dry-run")


def test_the_known_activations_and_rope_types_are_those_of_transformers():
    assert set(ACTIVATIONS) == set(transformers.activations.ACT2CLS)
    assert set(ROPE_TYPES) == {"default", *transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS}


@pytest.mark.parametrize("spelling", [{}, {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}])
@pytest.mark.parametrize("kind", ROPE_TYPES)
def test_rope_scaling_needs_the_keys_that_transformers_needs(kind, spelling):
    write_llama("base", config=spelling | {"max_position_embeddings": 64, "head_dim": 4})
    values = {"factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    values |= dict.fromkeys(("short_factor", "long_factor"), (1.0, 1.0))
    needed = {key: values[key] for key in ROPE_TYPES[kind]}

    def set_scaling(keys):
        return (
            "edit",
            "base",
            "-o",
            "out",
            "--no-sync",
            "--set",
            f"rope_scaling={json.dumps({'rope_type': kind} | keys)}",
        )

    for key in needed:
        rest = {other: value for other, value in needed.items() if other != key}
        assert f"needs {key}" in refused(*set_scaling(rest))
        with pytest.raises(Exception, match=key):
            transformers.LlamaConfig(rope_parameters={"rope_type": kind, **rest})
    assert not succeeds(*set_scaling(needed), "--set", "max_position_embeddings=128").err
    transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(transformers.AutoConfig.from_pretrained("out"))


def test_a_misspelt_name_gets_a_warning():
    write_llama("base", config={"hidden_act": "silu"})
    command = "edit", "base", "-o", "out", "--dry-run", "--set"
    assert "did you mean silu?" in succeeds(*command, "hidden_act=sillu").err
    assert "did you mean yarn?" in succeeds(*command, 'rope_scaling={"rope_type": "yran", "factor": 2}').err
    assert not succeeds(*command, "hidden_act=gelu").err
