"""Inputs that run as given, but with a warning: stray keys, percentages, repeats and other RoPE settings."""

import itertools

import pytest
import transformers

from support.adapters import write_lora
from support.cli import refused, succeeds
from support.merging import recipe_of, write_family, write_recipe
from support.models import assert_same_tensors, edit_json, read_tensors, write_llama
from weightsmith.alignment.settings import list_differing_settings
from weightsmith.naming.rope import DEFAULT_THETAS, read_rope
from weightsmith.sidefiles import SideFiles

TIES = recipe_of("ties", {"a": {}, "b": {}}, "base", weight=1, density=0.5)
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
ROPES = {
    "llama": [
        {},
        {"rope_theta": 10000, "rope_scaling": None},
        {"rope_theta": 1e6},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "yarn", **YARN}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
    ],
    "gemma3_text": [
        {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        {"rope_theta": 1e6, "rope_local_base_freq": 1e3},
        {"rope_local_base_freq": 1e4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ],
    "gpt_neox": [{"rotary_emb_base": base, "rotary_pct": share} for base in (1e4, 1e5) for share in (0.25, 0.5)],
}


def merge(recipe, out="out"):
    return succeeds("merge", write_recipe(recipe), out).err


def as_files(config):
    return SideFiles().with_json("config.json", config)


@pytest.mark.parametrize("model_type", ROPES)
def test_rope_settings_differ_exactly_when_transformers_reads_them_differently(model_type):
    cases = []
    for settings in ROPES[model_type]:
        stated = as_files({"model_type": model_type, "max_position_embeddings": 64} | settings)
        loaded = transformers.AutoConfig.for_model(**stated.json("config.json"))
        meaning = {key: value for key, value in loaded.rope_parameters.items() if key != "type"}
        cases += [(stated, meaning), (as_files(loaded.to_dict()), meaning)]
    for (a, meaning_a), (b, meaning_b) in itertools.product(cases, cases):
        assert bool(list_differing_settings(a, b)) == (meaning_a != meaning_b), (a.config, b.config)


@pytest.mark.parametrize("model_type", DEFAULT_THETAS)
def test_the_default_bases_are_those_of_transformers(model_type):
    loaded = as_files(transformers.AutoConfig.for_model(model_type).to_dict())
    assert read_rope(loaded)["rope_theta"] == DEFAULT_THETAS[model_type]


def test_other_rope_settings_are_warned_about():
    write_family(config={"rope_theta": 1e4})
    edit_json("a/config.json", rope_theta=None, rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    assert not merge(TIES)
    edit_json("a/config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    edit_json("b/config.json", rope_scaling={"type": "yarn", **YARN})
    for warnings in (
        merge(TIES, "other"),
        succeeds(*["chat-vector", "base", "--chat", "a", "--base", "b", "-o", "chat"]).err,
    ):
        assert "rope_theta" in warnings and "rope_scaling" in warnings


def test_keys_that_mergekit_ignores_are_warned_about():
    write_family()
    noted = {
        "description": "mine",
        "license": "mit",
        "models": [{"model": "a", "comment": "x"}, {"model": {"model": {"path": "b", "note": 1}}}],
        "parameters": {"weight": [{"value": 1, "why": "x"}], "density": 0.5, "sparsify": {"how": "top"}},
    }
    warnings = merge(TIES | noted)
    assert all(f"{key} " in warnings for key in ("description", "license", "comment", "note", "why", "sparsify"))
    merge(TIES, "tidy")
    assert_same_tensors(read_tensors("out"), read_tensors("tidy"))


@pytest.mark.parametrize(
    ("keys", "meant"),
    [
        ({"parameters": {"weight": 1, "normalise": False}}, "normalize"),
        ({"normalise": False}, "normalize"),
        ({"parameters": {"Weight": 1}}, "weight"),
        ({"tokeniser_source": "union"}, "tokenizer_source"),
        ({"models": [{"model": "a", "params": {"weight": 2}}]}, "parameters"),
        ({"parameters": {"weight": [{"fitler": "mlp", "value": 1}]}}, "filter"),
    ],
)
def test_near_misses_are_refused(keys, meant):
    assert f"Did you mean {meant}?" in refused("merge", write_recipe(TIES | keys), "out")


@pytest.mark.parametrize(
    ("method", "parameters", "named"),
    [
        ("ties", {"weight": 1, "density": 53}, "density 53"),
        ("ties", {"weight": 1, "density": 0.5, "lambda": [1, 80]}, "lambda 80"),
        ("ties", {"weight": 60, "density": 0.5}, None),
        ("ties", {"weight": 60, "normalize": False}, "weight 60"),
        ("task_arithmetic", {"weight": 60}, "weight 60"),
        ("task_arithmetic", {"weight": -1.5}, None),
        ("slerp", {"t": [{"filter": "mlp", "value": 50}, {"value": 0.5}]}, "t 50"),
        ("slerp", {"t": 1.2}, None),
        ("sce", {"select_topk": 10}, "select_topk 10"),
    ],
)
def test_percentages_in_recipes(method, parameters, named):
    write_family()
    warnings = merge(recipe_of(method, {"a": {}}, "base", **parameters))
    assert named in warnings if named else not warnings


def test_percentages_in_flags_and_a_chat_vector_added_twice():
    for seed, name in enumerate(("base", "subject", "chat", "other")):
        write_llama(name, seed, template="{{ messages }}")
    write_lora("lora", {"model.layers.0.self_attn.q_proj": (16, 16)})

    def add(subject, chat, scale, out):
        return succeeds("chat-vector", subject, "--chat", chat, "--base", "base", "--scale", scale, "-o", out).err

    assert "--scale 80" in add("subject", "chat", 80, "large")
    assert (
        "--weight 80" in succeeds(*["merge-adapter", "lora", "--base", "base", "--weight", "80", "-o", "adapted"]).err
    )
    assert not add("subject", "chat", 0.8, "once") and not add("once", "other", 1, "both")
    assert "already" in add("once", "chat", 1, "twice") and "already" in add("both", "chat", 1, "later")
    assert not add("once", "chat", -0.8, "undone") and not add("chat", "chat", 0.3, "further")


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ("--method linear --param weight=[0.9,0.1]", True),
        ("--method task_arithmetic --base base --param weight=[0.9,0.1]", True),
        ("--method task_arithmetic --base base --param weight=[0,1,1,0]", False),
        ("--method linear --param weight=[0.9,0.1] --param weight=[0.1,0.9]", False),
        ("--method linear --weight 0.9 --weight 0.1", False),
    ],
)
def test_a_gradient_that_reads_as_one_weight_for_each_model(options, warns):
    for seed, name in enumerate(("base", "a", "b")):
        write_llama(name, seed)
    outcome = succeeds("merge", "a", "b", *options.split(), "-o", "out", "--dry-run")
    assert ("is a gradient over the layers" in outcome.err) == warns
