"""Each command once, against NumPy, so that every dependency is used in whatever version is installed."""

import base64
import importlib.util
import json
import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import weightsmith as ws
from support.arrays import QUERY, WORDS, assert_holds, read_arrays, write_adapter, write_model
from support.cli import cli, refused, succeeds
from support.paddle import PADDLE, copy_case, load_pdparams
from weightsmith.cli.app import COMMANDS


@pytest.fixture(autouse=True)
def models(in_a_scratch_folder):
    return [write_model(name, seed) for seed, name in enumerate("abc")]


def combine(function, *models):
    return {name: function(*(model[name].astype(np.float64) for model in models)) for name in models[0]}


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


@pytest.mark.parametrize("command", COMMANDS.split())
def test_each_command_has_help_and_a_test_here(command):
    assert "Usage" in succeeds(command, "--help").out
    assert re.search(rf'(succeeds|cli|refused)\("{command}"', Path(__file__).read_text(encoding="utf-8"))


def test_mistakes_on_the_command_line():
    assert "No such option" in refused("convert", "a", "-o", "out", "--colour")
    assert "--output" in refused("convert", "a")
    assert "--overwrite" in refused("convert", "a", "-o", "b")


def test_calc(models):
    succeeds("calc", "(a + b)/2", "a=a", "b=b", "-o", "out", "--dtype", "bfloat16")
    assert {array.dtype for array in read_arrays("out").values()} == {np.dtype(ml_dtypes.bfloat16)}
    for name, array in read_arrays("out").items():
        np.testing.assert_allclose(array.astype(np.float32), (models[0][name] + models[1][name]) / 2, rtol=2**-8)


@pytest.mark.parametrize(("output", "scheme"), [("out.gguf", "Q8_0"), ("out", "fp8")])
def test_quantising(output, scheme):
    plain = write_model("wide", inner=32)
    tokens = {"model": {"type": "BPE", "vocab": {word: id for id, word in enumerate(WORDS)}, "merges": []}}
    Path("wide/tokenizer.json").write_text(json.dumps(tokens | {"pre_tokenizer": {"type": "ByteLevel"}}))
    assert ("Q8_0" if output != "out" else "float8") in succeeds(
        "convert", "wide", "--quantize", scheme, "-o", output
    ).out
    succeeds("convert", output, "-o", "back", "--dtype", "float32")
    for name, array in read_arrays("back").items():
        np.testing.assert_allclose(array, plain[name], atol=0.04 * np.abs(plain[name]).max())


def test_chat_vector(models):
    template = "{% for m in messages %}<s> {{ m.content }} </s>{% endfor %}"
    Path("b/chat_template.jinja").write_text(template)
    succeeds("chat-vector", "c", "--chat", "b", "--base", "a", "-o", "out")
    assert_holds("out", combine(lambda a, b, c: c + b - a, *models), 1e-6)
    assert Path("out/chat_template.jinja").read_text() == template


def test_an_adapter_is_merged_and_extracted_again(models):
    merged = models[0] | {QUERY: models[0][QUERY] + write_adapter("lora")}
    succeeds("merge-adapter", "lora", "--base", "a", "-o", "merged")
    assert_holds("merged", merged, 1e-6)
    succeeds("extract-adapter", "merged", "--base", "a", "--rank", 2, "-o", "extracted")
    succeeds("merge-adapter", "extracted", "--base", "a", "-o", "again")
    assert_holds("again", merged, 1e-5)


@pytest.mark.parametrize(("format", "tolerance"), [("exact", 0), ("additive", 1e-6)])
def test_deltas(models, format, tolerance):
    succeeds("delta", "make", "a", "b", "--format", format, "-o", "delta")
    succeeds("delta", "apply", "a", "delta", "-o", "out")
    assert_holds("out", models[1], tolerance)


def test_a_token_is_added_to_tokenizer_json(models):
    succeeds("resize-vocab", "a", "--add-token", "<new>", "-o", "out")
    assert read_json("out/tokenizer.json")["added_tokens"][-1].items() >= {("id", len(WORDS)), ("content", "<new>")}
    head = read_arrays("out")["lm_head.weight"]
    assert len(head) == len(WORDS) + 1 and (head[:-1] == models[0]["lm_head.weight"]).all()


def test_a_sentencepiece_model_is_read_and_edited():
    succeeds("convert", PADDLE / "lora/base", "--to", "hf", "-o", "pieces")
    succeeds("calc", "2*a", "a=pieces", "-o", "chat")
    for folder, text in (("pieces", "<unused0>"), ("chat", "<turn>")):  # the chat model gave a reserved token a name
        pieces = ModelProto.FromString(Path(folder, "tokenizer.model").read_bytes())
        pieces.pieces[-1].piece = text
        Path(folder, "tokenizer.model").write_bytes(pieces.SerializeToString())
    added = {"added_tokens_decoder": {len(pieces.pieces) - 1: {"content": "<turn>", "special": True}}}
    Path("chat/tokenizer_config.json").write_text(json.dumps(read_json("chat/tokenizer_config.json") | added))
    succeeds("chat-vector", "pieces", "--chat", "chat", "--base", "pieces", "-o", "out")
    assert sentencepiece.SentencePieceProcessor("out/tokenizer.model").piece_to_id("<turn>") == len(pieces.pieces) - 1


@pytest.mark.parametrize("target", [("deepspeed", "--tp", 2), ("paddle",)], ids=lambda target: target[0])
def test_convert_there_and_back(models, target):
    succeeds("convert", "a", "--to", *target, "-o", "there")
    succeeds("convert", "there", "--to", "hf", "-o", "back")
    assert_holds("back", models[0])


def test_a_paddlenlp_adapter():
    copy_case("lora")
    succeeds("merge-adapter", "adapter", "--base", "base", "-o", "out")
    assert_holds("out", load_pdparams(PADDLE / "lora/expected/model_state.pdparams"), 1e-5)


def test_llama_3s_tokenizer_is_rebuilt_and_the_installed_tokenizers_reads_it():
    from tokenizers import Tokenizer

    shutil.copytree(PADDLE / "lora/base", "base", ignore=shutil.ignore_patterns("sentencepiece*", "special_tokens*"))
    words = [*(bytes([byte]) for byte in range(256)), b"he", b" t", b" the"]
    Path("base/tokenizer.model").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(w), n) for n, w in enumerate(words))
    )
    Path("base/tokenizer_config.json").write_text('{"tokenizer_class": "Llama3Tokenizer", "add_eos_token": true}')
    succeeds("convert", "base", "--to", "hf", "-o", "out")
    tokenizer = Tokenizer.from_file("out/tokenizer.json")
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # tokenizers 1.0 encodes in two steps
    assert list(encoder.encode("he then<|eot_id|>").ids) == [259, 256, 258, ord("n"), 268, 260]


def test_merge(models):
    tuned = [{"model": name, "parameters": {"weight": 0.5, "density": 1}} for name in "bc"]

    def write_recipe(method):
        Path("recipe.yml").write_text(json.dumps({"merge_method": method, "base_model": "a", "models": tuned}))

    def ties(a, b, c):
        updates = np.stack([b - a, c - a])
        agrees = np.sign(updates) == np.sign(updates.sum(0))
        return a + (updates * agrees).sum(0) / np.maximum(agrees.sum(0), 1)

    write_recipe("ties")
    succeeds("merge", "recipe.yml", "-o", "out")
    assert_holds("out", combine(ties, *models), 1e-6)


@pytest.mark.parametrize(
    "command", [("merge", "tabs.yml"), ("convert", "a", "--to", "deepspeed", "--layout", "tabs.yml")]
)
def test_yaml_that_is_indented_with_tabs(command):
    Path("tabs.yml").write_text("merge_method: linear\nmodels:\n\t- model: a\n")
    message = refused(*command, "-o", "out")
    assert "line 3" in message and "Indent with spaces" in message


def test_average_and_a_merge_without_a_recipe(models):
    succeeds("average", "a", "b", "c", "-o", "mean")
    succeeds("merge", "a", "b", "c", "--method", "linear", "-o", "merged")
    for folder in ("mean", "merged"):
        assert_holds(folder, combine(lambda *arrays: np.mean(arrays, 0), *models), 1e-6)


def test_combine_adapters(models):
    update = write_adapter("lora")
    succeeds("combine-adapters", "lora", "lora", "--weight", 3, "--weight", -1, "--rank", 2, "-o", "twice")
    succeeds("convert", "a+twice", "-o", "out")
    assert_holds("out", models[0] | {QUERY: models[0][QUERY] + 2 * update}, 1e-5)


def test_edit(models):
    succeeds("edit", "a", "--layers", "0,0", "--set", "chat_template=alpaca", "-o", "out")
    assert (read_arrays("out")[QUERY.replace(".0.", ".1.")] == models[0][QUERY]).all()
    assert read_json("out/config.json")["num_hidden_layers"] == 2


def test_the_users_own_tensors_and_function(models):
    ws.map(lambda _, a, b: np.maximum(a, b), "a", ws.from_tensors(models[1])).save("out")
    assert_holds("out", combine(np.maximum, *models[:2]))


def test_moe(models):
    experts = [{"source_model": name, "positive_prompts": [f"{name} d"]} for name in "bc"]
    Path("moe.yml").write_text(json.dumps({"base_model": "a", "gate_mode": "cheap_embed", "experts": experts}))
    succeeds("moe", "moe.yml", "-o", "out")
    out, block = read_arrays("out"), "model.layers.1.block_sparse_moe"
    assert np.array_equal(out[f"{block}.experts.1.w2.weight"], models[2]["model.layers.1.mlp.down_proj.weight"])
    total = models[0]["model.embed_tokens.weight"][[WORDS.index(word) for word in ("<s>", "c", "d")]].sum(0)
    np.testing.assert_allclose(out[f"{block}.gate.weight"][1], total / np.linalg.norm(total), atol=1e-6)


@pytest.mark.parametrize("method", ["affine", "omp"])
def test_transplant_tokenizer(models, method):
    shutil.copytree("a", "donor")
    Path("donor/tokenizer.json").write_text(Path("a/tokenizer.json").read_text().replace('"e"', '"z"'))
    succeeds("transplant-tokenizer", "a", "--donor", "donor", "--method", method, "-o", "out")
    old, new = models[0]["lm_head.weight"], read_arrays("out")["lm_head.weight"]
    origin = old[3:7].mean(0) * (method == "affine")  # either method projects onto what the shared rows span
    weights = (old[7] - origin) @ np.linalg.pinv(old[3:7] - origin, 1e-5)
    rest = origin if method == "affine" else (1 - weights.sum()) * old.mean(0)
    projected = weights @ (old[3:7] - origin) + rest
    np.testing.assert_allclose(new, [*old[:7], projected], atol=1e-4)


def test_inspect(models):
    assert "LlamaForCausalLM" in succeeds("inspect", "a").out
    assert succeeds("inspect", "a", "--json").json["parameters"] == sum(array.size for array in models[0].values())


def test_diff():
    succeeds("diff", "a", "a")
    assert cli("diff", "a", "b", "--html", "page.html").status == 1
    assert "q_proj" in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.skipif(bool(importlib.util.find_spec("torch")), reason="torch is installed")
def test_what_needs_torch_says_so():
    assert 'pip install ".[torch]"' in refused("verify", "a")
    assert 'pip install ".[torch]"' in refused("calc", "2*a", "a=a", "-o", "out", "--device", "cuda")
    with pytest.raises(ws.WeightsmithError, match="state_dict needs torch"):
        ws.open("a").state_dict()
    experts = [{"source_model": "b", "positive_prompts": "b"}] * 2
    Path("moe.yml").write_text(json.dumps({"base_model": "a", "experts": experts}))
    assert 'pip install ".[torch]"' in refused("moe", "moe.yml", "-o", "out")
    Path("text.txt").write_text("a b c")
    assert 'pip install ".[torch]"' in refused("eval", "a", "--text", "text.txt")
    search = "a + s*(b - a)", "a=a", "b=b", "--vary", "s=0:1", "--text", "text.txt", "-o", "out"
    assert 'pip install ".[search]"' in refused("search", *search)
