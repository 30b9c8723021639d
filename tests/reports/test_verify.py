import importlib.util
import shutil
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers

import weightsmith as ws
from support import SMOL_CHAT
from support.cli import cli, refused, succeeds
from support.models import (
    EMBEDDING,
    HEAD,
    NORM,
    QUERY,
    TEMPLATE,
    edit_json,
    load_model,
    load_tokenizer,
    read_tensors,
    write_llama,
    write_tensors,
)
from weightsmith.reports.verify import loading, memory, probes, scores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LINEAR = ["q_proj", "v_proj", "down_proj"]
WORDS = ("<unk>", "<s>", "</s>", *(f"w{i}" for i in range(61)))
CHAT = {"added": ["<im_start>", "<im_end>"], "template": TEMPLATE, "eos": "<im_end>"}


def train(model, folder, spread=0.05, **options):
    """Save a LoRA with random factors, and return PEFT's model."""
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **{"target_modules": LINEAR} | options))
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=spread)
    tuned.save_pretrained(folder)
    return tuned


def check_good_and_bad_merges(base, spread):
    tuned = train(load_model(base), "lora", spread, target_modules=[*LINEAR, "lm_head"])
    tuned.merge_and_unload().save_pretrained("by-peft")
    load_tokenizer(base).save_pretrained("by-peft")
    ws.merge_adapter(base, "lora").save("ours", sync=False)
    ws.merge_adapter(base, "lora", weights=[0.5]).save("half", sync=False)
    found = {model: ws.verify(model, base=base, adapter="lora") for model in ("ours", base, "half", "by-peft")}
    assert [model for model, result in found.items() if result.passed] == ["ours"], found
    assert all("differs from PEFT's unmerged model" in result.problems[0] for result in list(found.values())[1:])
    present = [found[model].comparison.effect_present for model in ("ours", base, "half")]
    assert present == pytest.approx([1, 0, 0.5], abs=0.1)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_our_merge_passes_and_bad_ones_fail(dtype):
    write_llama("base", words=WORDS, tied=True, dtype=dtype)
    check_good_and_bad_merges("base", 0.05)


@pytest.mark.hub
@pytest.mark.usefixtures("chat_model_is_served")
@pytest.mark.long
def test_on_a_real_model(monkeypatch):
    monkeypatch.setattr(scores, "DRAWS", 1)  # the verdicts rest on the median, which one draw settles
    ours = check_good_and_bad_merges(SMOL_CHAT, 0.03)["ours"]
    assert ours.chat.stopped and "Paris" in ours.chat.reply and not ours.warnings


def test_scores_match_torch():
    write_llama("a", 0, words=WORDS)
    write_llama("b", 1, words=WORDS)
    outcome = cli("verify", "a", "--against", "b", "--json")
    sequences = probes.build_probes(load_tokenizer("a"), len(WORDS))
    a, b = (
        torch.cat([load_model(m)(torch.tensor([ids])).logits[0] for ids in sequences]).double().detach() for m in "ab"
    )
    kl = torch.nn.functional.kl_div(a.log_softmax(1), b.log_softmax(1), reduction="none", log_target=True).sum(1)
    wanted = {"kl": kl.mean(), "median_kl": kl.quantile(0.5)}
    wanted |= {"top1": (a.argmax(1) == b.argmax(1)).double().mean(), "largest_error": (a - b).abs().max()}
    assert outcome.status == 1 and not outcome.json["passed"]
    assert outcome.json["comparison"]["model"] == pytest.approx({k: float(v) for k, v in wanted.items()}, rel=1e-4)


def test_a_cast_is_within_rounding_and_a_small_fault_is_not():
    tensors = write_llama("exact", words=WORDS)
    write_llama("other", 1, words=WORDS)
    write_llama("faulty", words=WORDS, extra={QUERY: tensors[QUERY] * 1.05})
    succeeds("convert", "exact", "--dtype", "bfloat16", "-o", "cast")
    assert "the base (the whole effect)" in succeeds("verify", "cast", "--against", "exact", "--base", "other").out
    succeeds("verify", "cast", "--against", "exact", "--dtype", "bfloat16")
    assert cli("verify", "faulty", "--against", "exact").status == 1


def test_an_update_that_rounding_ate_fails():
    write_llama("base", words=WORDS, dtype=torch.bfloat16, extra={NORM: torch.full((16,), 4.0)})
    train(load_model("base"), "lora", 1e-4)
    ws.merge_adapter("base", "lora").save("eaten")
    ws.merge_adapter("base", "lora").save("kept", dtype="float32")
    assert "--dtype float32" in ws.verify("eaten", base="base", adapter="lora").problems[0]
    assert ws.verify("kept", base="base", adapter="lora").passed


def test_an_adapter_with_more_tokens():
    write_llama("base", words=WORDS)
    model, tokenizer = load_model("base"), load_tokenizer("base")
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer))
    train(model, "lora", modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained("lora")
    ws.merge_adapter("base", "lora").save("merged")
    succeeds("verify", "merged", "--base", "base", "--adapter", "lora")
    assert "1 token of lora missing" in ws.verify("base", base="base", adapter="lora").problems[0]


def test_a_token_that_the_base_has_no_row_for_is_not_lost():
    write_llama("base", words=WORDS, added=["<image>"], rows=len(WORDS))  # as in Gemma 3 1B
    train(load_model("base"), "lora")
    load_tokenizer("base").save_pretrained("lora")
    ws.merge_adapter("base", "lora").save("merged")
    assert ws.verify("merged", base="base", adapter="lora").problems == ()


def test_a_model_is_asked_not_to_reason_first():
    write_llama("model", template="{{ 'answer' if enable_thinking is false else 'think' }}")
    assert probes._chat(load_tokenizer("model"), probes.QUESTION) == "answer"


def test_equal_weights_with_tokens_at_other_ids_fail():
    write_llama("a", words=WORDS)
    write_llama("b", words=[*WORDS[:-2], "w60", "w59"])
    assert ws.verify("a", against="b").problems == ("2 tokens of b missing or at another id: w60, w59.",)


def test_a_fault_in_one_token_is_found():
    tensors = write_llama("a", words=WORDS, added=["<new>"])
    tensors[EMBEDDING][-1] = 0
    write_llama("b", words=WORDS, added=["<new>"], extra=tensors)
    assert "the mean KL" in ws.verify("b", against="a").problems[0]


def test_other_kinds_of_model():
    gpt2 = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, n_positions=20)
    t5 = transformers.T5Config(vocab_size=64, d_model=16, d_ff=24, num_layers=1, num_heads=2, d_kv=8)
    bert = transformers.BertConfig(vocab_size=64, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    transformers.GPT2LMHeadModel(gpt2).save_pretrained("short")
    transformers.T5ForConditionalGeneration(t5).save_pretrained("encoder-decoder")
    transformers.BertModel(bert).save_pretrained("headless")
    for folder in ("short", "encoder-decoder", "headless"):
        found = ws.verify(folder)
        assert found.passed and found.finite


def test_a_classifier():
    write_llama("base", words=WORDS)
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
    train(model, "lora", task_type="SEQ_CLS")
    ws.merge_adapter("base", "lora").save("merged")
    found = ws.verify("merged", base="base", adapter="lora")
    assert found.passed and found.architecture == "LlamaForSequenceClassification"


@pytest.mark.parametrize(
    ("extra", "problem"),
    [
        ({HEAD: None}, "1 tensor missing, and filled with random values: lm_head.weight"),
        ({"stray.weight": torch.ones(1)}, "LlamaForCausalLM has no place for: stray.weight"),
        ({NORM: torch.ones(3)}, f"of another shape than the config gives: {NORM}"),
        ({NORM: torch.full((16,), torch.nan)}, "NaN or Inf"),
    ],
)
def test_faults_in_loading(extra, problem):
    write_llama("model", extra=extra)
    outcome = cli("verify", "model")
    assert outcome.status == 1 and problem in outcome.out


def write_parrot(folder, token):
    """A chat model that always says one token."""
    tensors = write_llama(folder, **CHAT)
    tensors = {name: torch.zeros_like(x) if "layers" in name else torch.ones_like(x) for name, x in tensors.items()}
    tensors[HEAD][token] = 2
    write_tensors(folder, tensors)


def test_whether_a_chat_turn_stops(monkeypatch):
    monkeypatch.setattr(probes, "LONGEST_REPLY", 5)
    write_parrot("stops", 9)
    assert 'stops after 1 token: "<im_end>"' in succeeds("verify", "stops").out
    edit_json("stops/generation_config.json", eos_token_id=2)
    assert "<im_end>, which is not a stop token" in ws.verify("stops").problems[0]
    write_parrot("rambles", 4)
    assert ws.verify("rambles").problems == ("A chat turn had not stopped after 5 tokens.",)
    assert ws.verify("rambles", against="rambles").warnings == ws.verify("rambles").problems


def test_one_model_at_a_time(monkeypatch):
    for seed, name in enumerate("abc"):
        write_llama(name, seed)
    train(load_model("b"), "lora")
    weights, load = [], loading.load_model

    def watched(*arguments):
        assert not any(weight() is not None for weight in weights)
        model, keys = load(*arguments)
        weights.append(weakref.ref(model.get_input_embeddings()))
        return model, keys

    monkeypatch.setattr(loading, "load_model", watched)
    ws.verify("a", base="b", against="c")
    ws.verify("a", base="b", adapter="lora")
    assert len(weights) == 5


def test_code_that_came_with_a_model_never_runs():
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    write_llama("known", config={"auto_map": classes})
    write_llama("unknown", config={"auto_map": classes, "model_type": "custom", "architectures": ["Model"]})
    for folder in ("known", "unknown"):
        Path(folder, "custom.py").write_text("open('ran', 'w').close()")
    succeeds("verify", "known")
    assert "code that came with the model" in refused("verify", "unknown")
    assert not Path("ran").exists()


def test_the_base_is_the_one_that_the_adapter_names():
    write_llama("base")
    train(load_model("base"), "lora").merge_and_unload().save_pretrained("merged")
    named = succeeds("verify", "merged", "--adapter", "lora", "--json").json
    assert (
        named["comparison"]
        == succeeds("verify", "merged", "--adapter", "lora", "--base", "base", "--json").json["comparison"]
    )
    assert cli("verify", "base", "--adapter", "lora").status == 1


def test_refusals(monkeypatch):
    write_llama("base")
    train(load_model("base"), "untrained", 0)
    train(load_model("base"), "lora")
    shutil.copytree("lora", "partial")
    tensors = {name: x for name, x in read_tensors("lora").items() if "layers.1" not in name}
    write_tensors("partial", tensors, "adapter_model.safetensors")
    assert "changes nothing" in refused("verify", "base", "--base", "base", "--adapter", "untrained")
    assert "missing adapter keys" in refused("verify", "base", "--base", "base", "--adapter", "partial")
    edit_json("lora/adapter_config.json", base_model_name_or_path=None)
    assert "--adapter needs --base" in refused("verify", "base", "--adapter", "lora")
    assert "--base needs" in refused("verify", "base", "--base", "base")
    assert "lora is an adapter" in refused("verify", "lora")
    with pytest.raises(ws.WeightsmithError, match="Save the model"):
        ws.verify(ws.merge_adapter("base", "lora"))

    monkeypatch.setattr(loading, "load_model", lambda *_: pytest.fail("loaded before the checks"))
    monkeypatch.setattr(memory, "available", lambda: memory.OVERHEAD + 15_000)
    assert "is available. --dtype bfloat16 needs" in refused("verify", "base")
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "peft" else find_spec(name))
    assert 'verify needs peft. In your clone of weightsmith, run: pip install ".[torch]"' in refused("verify", "base")
