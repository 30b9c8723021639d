"""`edit --set KEY=null`, against what transformers' config classes take."""

import pytest
import transformers

from support.cli import cli, refused, succeeds
from support.models import edit_json, read_json, write_llama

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
