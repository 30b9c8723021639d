"""`calc`, `chat-vector`, recipes, deltas, extraction and `diff` see the same tensors in the same models."""

import shutil

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import weightsmith as ws
from support.architectures import tiny_model
from support.cli import succeeds
from support.models import (
    EMBEDDING,
    HEAD,
    QUERY,
    WORDS,
    assert_same_tensors,
    llama_tensors,
    load_model,
    read_json,
    read_tensors,
    write_json,
    write_llama,
    write_tensors,
)

CAUSAL, VISION = "AutoModelForCausalLM", "AutoModelForImageTextToText"
ROLES = ("subject", "chat", "base")
# Both stand for subject + chat - base. Excluded tensors keep the values of the base_model.
ON_SUBJECT = {"base_model": "subject", "models": [("chat", 1), ("base", -1)]}
ON_BASE = {"base_model": "base", "models": [("subject", 1), ("chat", 1)]}


def write_recipe(base_model, models):
    entries = [{"model": model, "parameters": {"weight": weight}} for model, weight in models]
    write_json("recipe.yml", {"merge_method": "task_arithmetic", "base_model": base_model, "models": entries})


def run_commands(*options, recipe=ON_SUBJECT):
    """Write the sum by each command, check that all wrote the same, and return the folders."""
    write_recipe(**recipe)
    commands = {
        "by-calc": ("calc", "s + c - b", "s=subject", "c=chat", "b=base"),
        "by-chat-vector": ("chat-vector", "subject", "--chat", "chat", "--base", "base"),
        "by-recipe": ("merge", "recipe.yml"),
    }
    for out, command in commands.items():
        succeeds(*command, *options, "-o", out, "--no-sync", "--overwrite")
        assert_same_tensors(read_tensors(out), read_tensors("by-calc"))
        assert read_json(f"{out}/config.json") == read_json("by-calc/config.json")
    return list(commands)


def randomise(model, seed):
    """Small integers over 64, so that every order of summing gives the same bits."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data = torch.randint(-32, 32, parameter.shape, generator=generator) / 64
    return model


def assert_all_paired(a, b):
    found = ws.diff(a, b)
    assert not (found.only_in_a or found.only_in_b or found.reshaped)
    return found


@pytest.mark.parametrize("stores_head", [None, *ROLES])
@pytest.mark.parametrize("globs", [[EMBEDDING], [EMBEDDING, HEAD]])
def test_excluding_a_tied_embedding_excludes_its_head(stores_head, globs):
    models = {name: write_llama(name, tied=True, extra=exact_tensors(seed)) for seed, name in enumerate(ROLES)}
    if stores_head:
        write_tensors(stores_head, models[stores_head] | {HEAD: models[stores_head][EMBEDDING]})
    options = [word for glob in globs for word in ("--exclude", glob)]
    for out in run_commands(*options):
        result = load_model(out)
        assert result.config.tie_word_embeddings and HEAD not in read_tensors(out)
        assert torch.equal(result.lm_head.weight, models["subject"][EMBEDDING])
    assert_all_paired("subject", "chat")
    succeeds("extract-adapter", "chat", "--base", "base", "--rank", 2, *options, "-o", "lora")
    assert not [name for name in read_tensors("lora") if "embed" in name or "head" in name]


def exact_tensors(seed, rows=8, tied=True, layers=2):
    return {name: (tensor * 64).round() / 64 for name, tensor in llama_tensors(seed, rows, tied, layers=layers).items()}


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("fused", [["subject"], ["chat"], ["chat", "base"]])
def test_experts_match_whether_they_are_stored_fused_or_apart(model_type, fused):
    states = {}
    for seed, name in enumerate(ROLES):
        model = randomise(tiny_model(model_type), seed)
        model.save_pretrained(name, save_original_format=name not in fused)
        assert any("gate_up_proj" in key for key in read_tensors(name)) == (name in fused)
        states[name] = model.state_dict()
    expected = {key: value + states["chat"][key] - states["base"][key] for key, value in states["subject"].items()}
    for recipe in (ON_SUBJECT, ON_BASE) if "subject" not in fused and "base" not in fused else (ON_SUBJECT,):
        run_commands(recipe=recipe)
    assert read_tensors("by-calc").keys() == read_tensors("subject").keys()
    assert_same_tensors(load_model("by-calc").state_dict(), expected)

    load_model("by-calc").save_pretrained("other-way", save_original_format="subject" in fused)
    assert assert_all_paired("by-calc", "other-way").same_weights
    assert assert_all_paired("other-way", "by-calc").same_weights
    for format in ("additive", "exact"):
        ws.apply_delta("subject", ws.make_delta("subject", "chat", format=format)).save(format, sync=False)
        assert_same_tensors(read_tensors(format), read_tensors("chat"))


@pytest.mark.parametrize("glob", ["*.experts.down_proj", "*.experts.*.w2.weight"])
def test_experts_are_excluded_by_either_of_their_names(glob):
    for seed, name in enumerate(ROLES):
        randomise(tiny_model("mixtral"), seed).save_pretrained(name)
    run_commands("--exclude", glob)
    before, after = read_tensors("subject"), read_tensors("by-calc")
    assert {name for name in after if torch.equal(after[name], before[name])} == {n for n in after if ".w2." in n}


@pytest.mark.parametrize("text_type, model_type", [("qwen3", "qwen3_vl"), ("llama", "llava")])
@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_a_text_models_chat_vector_reaches_its_vision_language_sibling(text_type, model_type, original_format, tied):
    subject = randomise(tiny_model(model_type, VISION, tie_word_embeddings=tied), 0)
    subject.config.text_config.tie_word_embeddings = tied
    subject.save_pretrained("subject", save_original_format=original_format)
    sizes = ("hidden_size", "intermediate_size", "head_dim", "num_attention_heads", "num_key_value_heads")
    like = {key: getattr(subject.config.text_config, key) for key in sizes}
    text = {}
    for seed, name in enumerate(ROLES[1:], 1):
        text[name] = randomise(tiny_model(text_type, CAUSAL, tie_word_embeddings=tied, **like), seed)
        text[name].save_pretrained(name)
    expected = subject.state_dict()
    for key, value in text["chat"].state_dict().items():
        name = key.replace("model.", "model.language_model.")
        expected[name] = expected[name] + value - text["base"].state_dict()[key]
    for recipe in (ON_SUBJECT, ON_BASE):
        run_commands(recipe=recipe)
    assert_same_tensors(load_model("by-recipe", VISION).state_dict(), expected)
    found = ws.diff("subject", "chat")
    assert not found.only_in_b and len(found.tensors) == len(read_tensors("chat"))
    assert all(any(part in name for part in ("vis", "projector")) for name in found.only_in_a)


def test_a_recipe_that_excludes_the_vision_tower_stays_a_text_model():
    tensors = {name: write_llama(name, seed) for seed, name in enumerate(ROLES)}
    renamed = {f"language_model.{name}": tensor for name, tensor in tensors["subject"].items()}
    write_tensors("subject", renamed | {"vision_tower.weight": torch.ones(2)})
    write_recipe(**ON_BASE)
    succeeds("merge", "recipe.yml", "--exclude", "vision_tower.*", "-o", "out")
    assert read_tensors("out").keys() == tensors["base"].keys()


def save_tensors(model, folder="out"):
    model.save(folder, sync=False, overwrite=True)
    return read_tensors(folder)


def add_chat_vector(models, names):
    return {name: models["subject"][name] + models["chat"][name] - models["base"][name] for name in names}


@pytest.mark.parametrize("model_class", ["LlamaForCausalLM", "LlamaForSequenceClassification"])
def test_excluding_a_head_that_is_not_stored_leaves_the_embedding_in(model_class):
    models = {name: write_llama(name, extra=exact_tensors(seed, tied=False)) for seed, name in enumerate(ROLES[1:], 1)}
    models["subject"] = write_llama(
        "subject", tied=True, extra=exact_tensors(0), config={"architectures": [model_class]}
    )
    run_commands("--exclude", "lm_head*")
    expected = add_chat_vector(models, models["subject"]) | {HEAD: models["subject"][EMBEDDING]}
    assert_same_tensors(read_tensors("by-calc"), expected)

    write_llama("tied", 3, tied=True)
    adapter = save_tensors(ws.extract_adapter("subject", base="tied", rank=2, exclude=["lm_head*"]))
    assert torch.equal(adapter[f"base_model.model.{EMBEDDING}"], models["subject"][EMBEDDING])


def stack_layers(*slices):
    sources = [{"sources": [{"model": model, "layer_range": [start, stop]}]} for model, start, stop in slices]
    return ws.merge_recipe({"merge_method": "passthrough", "slices": sources})


def test_excluding_a_layer_of_an_unsaved_stack_leaves_its_repeat_in():
    a, b = (write_llama(name, layers=3, extra=exact_tensors(seed, layers=3)) for seed, name in enumerate("ab"))
    stacks = [(stack_layers((name, 0, 2), (name, 1, 3)), {"weight": 1}) for name in "ab"]
    result = save_tensors(ws.merge("linear", stacks, exclude=["model.layers.1.*"]))
    repeated = QUERY.replace("0", "1")
    assert torch.equal(result[repeated], a[repeated])
    assert torch.equal(result[QUERY.replace("0", "2")], (a[repeated] + b[repeated]) / 2)


@pytest.mark.parametrize("name", ["model.rotary_emb.inv_freq", "v_head.summary.weight"])
def test_a_middle_slice_gives_nothing_but_its_layers(name):
    write_llama("a"), write_llama("b", 1, extra={name: torch.ones(2)})
    report = stack_layers(("a", 0, 1), ("b", 0, 2), ("a", 1, 2)).save("out", sync=False)
    assert len(load_model("out").model.layers) == 4 and name not in read_tensors("out")
    assert any("left out" in note.text and name in note.names for note in report.notes)


@pytest.mark.parametrize("wrapper", ["", "retriever."])
def test_neither_of_two_equal_towers_is_guessed(wrapper):
    tensors = write_llama("chat", tied=True)
    write_llama("base", 1, tied=True)
    write_tensors("towers", {f"{wrapper}{tower}.{n}": t for tower in ("query", "doc") for n, t in tensors.items()})
    with pytest.raises(ws.WeightsmithError, match="In chat but not in towers"):
        ws.chat_vector("towers", chat="chat", base="base")
    assert not ws.diff("towers", "chat").tensors and not ws.diff("chat", "towers").tensors


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
def test_a_vision_models_vector_reaches_the_vision_tower(family):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    config = getattr(transformers, f"{family}Config")(text_config=sizes | {"vocab_size": 20}, vision_config=vision)
    randomise(getattr(transformers, f"{family}Model")(config), 0).save_pretrained("subject")
    models = {"subject": read_tensors("subject")}
    for seed, name in enumerate(ROLES[1:], 1):
        randomise(getattr(transformers, f"{family}VisionModel")(config.vision_config), seed).save_pretrained(name)
        bare = {key.removeprefix("vision_model."): tensor for key, tensor in read_tensors(name).items()}
        write_tensors(name, bare)
        models[name] = {f"vision_model.{key}": tensor for key, tensor in bare.items()}
    result = save_tensors(ws.chat_vector("subject", chat="chat", base="base"))
    assert_same_tensors(result, models["subject"] | add_chat_vector(models, models["chat"]))
    assert set(ws.diff("subject", "chat").tensors) == models["chat"].keys()
    assert not ws.diff("chat", "subject").only_in_a


@pytest.mark.parametrize("tied", [True, False])
def test_an_auxiliary_head_is_not_taken_for_the_head(tied):
    auxiliary = {"mtp.lm_head.weight": torch.ones(8, 16)}
    models = {n: write_llama(n, tied=tied, extra=exact_tensors(seed, tied=tied)) for seed, n in enumerate(ROLES[1:], 1)}
    subject = write_llama("subject", tied=True, extra=exact_tensors(0) | auxiliary)
    run_commands()
    expected = add_chat_vector(models | {"subject": subject | {HEAD: subject[EMBEDDING]}}, models["chat"])
    assert_same_tensors(read_tensors("by-calc"), expected | auxiliary)
    assert read_json("by-calc/config.json")["tie_word_embeddings"] == tied


@pytest.mark.parametrize("inner", [6, 16])  # with 16, gate_up_proj is square
@pytest.mark.parametrize("fused", [True, False])
def test_experts_match_when_they_are_stored_transposed(inner, fused):
    def turn(tensors):
        return {name: tensor.mT if ".experts." in name else tensor for name, tensor in tensors.items()}

    subject = tiny_model("qwen3_vl_moe", VISION)
    subject.config.text_config.moe_intermediate_size = inner
    subject = randomise(type(subject)(subject.config), 0)
    subject.save_pretrained("usual", save_original_format=False)
    shutil.copytree("usual", "subject")
    write_tensors("subject", turn(read_tensors("usual")))
    sizes = ("hidden_size", "moe_intermediate_size", "head_dim", "num_attention_heads", "num_key_value_heads")
    like = {key: getattr(subject.config.text_config, key) for key in sizes}
    models = {"subject": read_tensors("usual")}
    for seed, name in enumerate(ROLES[1:], 1):
        text = randomise(tiny_model("qwen3_moe", **like), seed)
        text.save_pretrained(name, save_original_format=not fused)
        models[name] = {key.replace("model.", "model.language_model."): t for key, t in text.state_dict().items()}
    run_commands()
    assert_same_tensors(read_tensors("by-calc"), turn(models["subject"] | add_chat_vector(models, models["chat"])))
    assert ws.diff("subject", "usual").same_weights and ws.diff("usual", "subject").same_weights
    for base, target in (("chat", "subject"), ("subject", "chat")):
        ws.make_delta(base, target, format="additive").save("delta", sync=False, overwrite=True)
        assert_same_tensors(save_tensors(ws.apply_delta(base, "delta")), read_tensors(target))
    adapters = (ws.extract_adapter(tuned, base="usual", rank=2) for tuned in ("by-calc", "by-usual"))
    ws.chat_vector("usual", chat="chat", base="base").save("by-usual", sync=False)
    torch.testing.assert_close(*map(save_tensors, adapters))


def test_a_delta_without_a_head_keeps_that_of_an_unknown_class():
    base = write_llama("base")
    write_json("base/config.json", {"architectures": ["ChatModel"]})
    write_tensors("delta", {name: tensor / 64 for name, tensor in llama_tensors(1, 8, tied=True).items()})
    assert torch.equal(save_tensors(ws.apply_delta("base", "delta"))[HEAD], base[HEAD])


def test_an_additive_delta_adds_none_of_the_bases_names_for_the_embedding():
    for seed, (name, kind) in enumerate({"base": "AutoModelForSeq2SeqLM", "target": CAUSAL}.items()):
        randomise(tiny_model("bart", kind), seed).save_pretrained(name)
    delta = ws.make_delta("base", "target", format="additive")
    assert_same_tensors(save_tensors(ws.apply_delta("base", delta)), read_tensors("target"))


STORAGE = st.fixed_dictionaries(
    {
        "prefix": st.sampled_from(["model.", "", "model.language_model.", "language_model.model."]),
        "fused": st.booleans(),
        "stores_head": st.booleans(),
        "order": st.permutations(range(3, len(WORDS))),
    }
)


def write_stored(folder, tensors, tied, prefix, fused, stores_head, order):
    """Write a model, given with fused experts and its rows in the order of WORDS, as some trainer might have."""
    rows, stored = [0, 1, 2, *order], {}
    for name, tensor in tensors.items():
        if name in (EMBEDDING, HEAD):
            stored[name] = tensor[rows]
        elif "experts" in name and not fused:
            module, _, kind = name.rpartition(".")
            parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            for index, expert in enumerate(tensor):
                halves = zip(parts, expert.chunk(len(parts)), strict=True)
                stored |= {f"{module}.{index}.{part}.weight": values for part, values in halves}
        else:
            stored[name] = tensor
    if tied and not stores_head:
        del stored[HEAD]
    shutil.rmtree(folder, ignore_errors=True)
    write_llama(folder, words=[WORDS[row] for row in rows], tied=tied, config={"model_type": "unknown"})
    head = "language_model.lm_head." if prefix.startswith("language_model") else "lm_head."
    write_tensors(folder, {n.replace("model.", prefix).replace("lm_head.", head): t for n, t in stored.items()})


@settings(max_examples=30)
@given(st.tuples(STORAGE, STORAGE, STORAGE), st.integers(2, 3), st.integers(0, 3), st.booleans(), st.booleans())
def test_the_commands_agree_however_each_input_is_stored(storage, layers, experts, tied, exclude):
    models = []
    for seed, (name, how) in enumerate(zip(ROLES, storage, strict=True)):
        tensors, generator = exact_tensors(seed, tied=tied, layers=layers), torch.Generator().manual_seed(seed)
        for layer in range(layers if experts else 0):
            for kind, shape in (("gate_up_proj", (experts, 6, 16)), ("down_proj", (experts, 16, 3))):
                tensors[f"model.layers.{layer}.mlp.experts.{kind}"] = torch.randint(64, shape, generator=generator) / 64
        models.append({HEAD: tensors[EMBEDDING]} | tensors)
        write_stored(name, models[-1], tied, **how)
    kept = {EMBEDDING, *([HEAD] if tied else [])} if exclude else set()
    expected = {n: t if n in kept else t + models[1][n] - models[2][n] for n, t in models[0].items()}
    write_stored("expected", expected, tied, **storage[0] | {"stores_head": False})

    run_commands(*(["--exclude", "*embed_tokens*"] if exclude else []))
    assert_same_tensors(read_tensors("by-calc"), read_tensors("expected"))
    write_stored("restored", expected, tied, **storage[1])
    assert assert_all_paired("by-calc", "restored").same_weights
