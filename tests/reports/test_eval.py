import json
import math
import random
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import weightsmith as ws
from support.adapters import write_lora
from support.cli import refused, succeeds
from support.models import (
    NORM,
    QUERY,
    WORDS,
    edit_json,
    load_model,
    load_tokenizer,
    read_json,
    write_llama,
    write_tokenizer,
)
from support.scoring import CHAT, CHATS, DOCUMENTS, compute_loss, list_losses, write_data, write_lines, write_task
from weightsmith.cli.scoring import split_tasks
from weightsmith.reports.evaluation.data import read_chats, read_passages, select
from weightsmith.reports.evaluation.loading import LoadedModel
from weightsmith.reports.evaluation.metrics import estimate_ratio, subtract
from weightsmith.reports.evaluation.tokens import Run, fit_context, tokenize_chat
from weightsmith.reports.verify import memory


@pytest.fixture(autouse=True)
def models(in_a_scratch_folder):
    write_data()
    write_llama("a", 0, **CHAT)
    write_llama("b", 1, dtype=torch.bfloat16, tied=True, added=CHAT["added"])


def score(*arguments):
    found = succeeds("eval", *arguments, "--json").json["scores"]
    return {model: {name: metric["value"] for name, metric in scores.items()} for model, scores in found.items()}


def test_the_loss_is_that_of_transformers():
    found = score("a", "b", "--text", "text.jsonl")
    for name in "ab":
        nats = sum(loss * count for loss, count in list_losses(name))
        predicted = sum(len(text) - 1 for text in DOCUMENTS)  # all but each first letter
        assert found[name]["text.loss"] == pytest.approx(compute_loss(name), rel=1e-6)
        assert found[name]["text.perplexity"] == pytest.approx(math.exp(compute_loss(name)), rel=1e-5)
        assert found[name]["text.bits_per_byte"] == pytest.approx(nats / math.log(2) / predicted, rel=1e-6)
    table = succeeds("eval", "a", "b", "--text", "text.jsonl", "--limit", 3, "-q")
    assert f"{compute_loss('b', DOCUMENTS[:3]):.2f}"[:-1] in table.out and "text 3" in table.out and not table.err


def test_after_a_start_token_every_byte_counts():
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    single = [start, {"Sequence": {"id": "A", "type_id": 0}}]
    tokens = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    processor = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": tokens}
    edit_json("a/tokenizer.json", post_processor=processor)
    ((loss, count),) = list_losses("a", ["a b é"])
    assert count == 3
    found = ws.evaluate("a", text=["a b é"]).scores["a"]
    assert (
        found["text.bits_per_byte"].value == pytest.approx(3 * loss / math.log(2) / 6) and not found["text.loss"].stderr
    )


def test_only_the_assistants_turns_are_scored():
    outcome = succeeds("eval", "a", "b", "--chat", "chat.jsonl", "--json")
    assert "b has no chat template, and gets that of a" in outcome.err
    for name in "ab":
        model, tokenizer, nats, count = load_model(name, dtype=torch.float32), load_tokenizer(name), 0, 0
        for chat in CHATS:
            ids, labels = [], []
            for message in chat:
                turn = tokenizer.convert_tokens_to_ids(["<im_start>", *message["content"].split(), "<im_end>"])
                ids += turn
                labels += [-100, *turn[1:]] if message["role"] == "assistant" else [-100] * len(turn)
            scored = sum(label != -100 for label in labels)
            nats += model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * scored
            count += scored
        assert outcome.json["scores"][name]["chat.loss"]["value"] == pytest.approx(nats / count, rel=1e-6)


def test_a_template_that_rewrites_earlier_turns_is_run_as_at_inference():
    tokenizer = load_tokenizer("a")
    # As Mistral's does, it shows the system message only before a question that is still open.
    tokenizer.chat_template = (
        "{% for m in messages[1:] %}{% if loop.last and m.role == 'user' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }} <im_end> {% endfor %}"
    )
    chat = [{"role": r, "content": c} for r, c in zip(["system", *["user", "assistant"] * 2], "abcde", strict=True)]
    runs = [(tokenizer.convert_ids_to_tokens(run.ids), run.scored) for run in tokenize_chat(tokenizer, chat)]
    end = "<im_end>"
    assert runs == [(["a", "b", end, "c", end], [3, 4]), (["b", end, "c", end, "a", "d", end, "e", end], [7, 8])]


def test_against_gives_the_divergence_and_the_agreement():
    found = score("b", "a", "--against", "a", "--text", "text.jsonl")
    batches = [load_tokenizer("a")(text, return_tensors="pt")["input_ids"] for text in DOCUMENTS]
    sides = (load_model(name, dtype=torch.float64) for name in "ab")
    with torch.no_grad():
        p, q = (torch.cat([model(ids).logits[0, :-1] for ids in batches]).log_softmax(1) for model in sides)
    assert list(found) == ["a", "b"] and "text.kl" not in found["a"]
    assert found["b"]["text.kl"] == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=1e-5)
    assert found["b"]["text.same_top_token"] == pytest.approx(float((p.argmax(1) == q.argmax(1)).double().mean()))
    assert found["b"]["text.loss_increase"] == pytest.approx(compute_loss("b") - compute_loss("a"), abs=1e-5)


def test_whatever_can_be_opened_scores_as_its_saved_copy():
    write_lora("lora", {QUERY.removesuffix(".weight"): (16, 16)})
    ws.convert("b", to="paddle").save("paddle")
    ws.open("a").save("fp8", quantize="fp8")
    models = ["a+lora", "paddle", "fp8", 0.3 * ws.open("b") + 0.7 * ws.open("a")]
    found = ws.evaluate(*models, text=DOCUMENTS).scores
    assert list(found) == ["a+lora", "paddle", "fp8", "model 4"]
    for number, (model, scores) in enumerate(zip(models, found.values(), strict=True)):
        ws.convert(model).save(f"saved{number}")
        assert scores["text.loss"].value == pytest.approx(compute_loss(f"saved{number}"), rel=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gemma3_text"])
def test_other_architectures_run_as_from_pretrained_runs_them(family, dtype):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 8, "vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **({} if family == "gpt2" else {"head_dim": 8}))
    torch.manual_seed(0)
    config.initializer_range = 0.3
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    write_tokenizer("model")
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    ids = load_tokenizer("model")(DOCUMENTS[0], return_tensors="pt")["input_ids"]
    expected = load_model("model", dtype=getattr(torch, dtype), **options)(ids, labels=ids).loss.item()
    found = ws.evaluate("model", text=DOCUMENTS[:1], dtype=dtype).scores["model"]
    assert found["text.loss"].value == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_a_task_scores_as_on_lm_evals_command_line(monkeypatch):
    from lm_eval.tasks import TaskManager

    task = write_task()
    state = random.getstate(), np.random.get_state()[1].tolist()
    options = "--num-fewshot", 2, "--apply-chat-template", "--batch-size", 4, "--json"
    ours = succeeds("eval", "a", "--task", "pick", "--include-path", "tasks", *options).json["scores"]["a"]
    assert state == (random.getstate(), np.random.get_state()[1].tolist())
    assert succeeds("eval", "a", "--task", task, *options).json["scores"]["a"] == ours

    # Only to save time, lm-eval does not index its own tasks or describe the machine.
    start = TaskManager.__init__
    monkeypatch.setattr(TaskManager, "__init__", lambda *a, **k: start(*a, **k | {"include_defaults": False}))
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    line = "lm_eval --model hf --model_args pretrained=a --device cpu --tasks pick --include_path tasks --num_fewshot 2"
    monkeypatch.setattr(sys, "argv", [*line.split(), "--apply_chat_template", "--output_path", "results"])
    runpy.run_module("lm_eval", run_name="__main__")
    theirs = read_json(next(Path("results").rglob("results*.json")))["results"]["pick"]
    assert ours["pick.acc"] == {
        "value": theirs["acc,none"],
        "stderr": theirs["acc_stderr,none"],
        "higher_is_better": True,
    }
    assert ours["pick.brier_score"]["value"] == pytest.approx(theirs["brier_score,none"], rel=1e-5)
    assert not ours["pick.brier_score"]["higher_is_better"]

    assert "Did you mean pick?" in refused("eval", "a", "--task", "pik", "--include-path", "tasks")
    assert "is empty" in refused("eval", "a", "--task", write_task("none", examples=0))
    edit_json(task, unsafe_code=True)
    assert "runs code that the model writes" in refused("eval", "a", "--task", task)


def test_the_standard_error_is_the_spread_between_samples():
    draws, estimates, differences = np.random.default_rng(0), [], []
    for _ in range(600):
        counts, difficulty = draws.integers(5, 50, 40), draws.normal(3, 1, 40)
        first, second = (estimate_ratio(counts * (difficulty + draws.normal(0, 0.1, 40)), counts) for _ in range(2))
        estimates.append(first)
        differences.append(subtract(first, second))
    for metrics in (estimates, differences):
        assert np.mean([m.stderr for m in metrics]) == pytest.approx(np.std([m.value for m in metrics]), rel=0.1)


@given(st.sets(st.integers(1, 59), min_size=1), st.integers(2, 70))
def test_windows_score_each_token_once_with_context(scored, length):
    windows = list(fit_context(Run(list(range(60)), sorted(scored)), length))
    assert [window.ids[position] for window in windows for position in window.scored] == sorted(scored)
    assert all(len(w.ids) <= length and w.scored[0] >= min(length // 2, w.ids[w.scored[0]]) for w in windows)


@given(st.text("ab \n", min_size=1).filter(str.strip), st.integers(2, 12))
def test_passages_lose_nothing_but_line_ends(text, length):
    passages = read_passages([text], length)
    assert "".join(passages).replace("\n", "") == text.strip().replace("\n", "") and max(map(len, passages)) <= length


@given(st.integers(0, 40), st.none() | st.integers(1, 50), st.floats(0, 0.9), st.booleans())
def test_the_two_parts_share_out_the_examples(count, limit, share, shuffle):
    whole, *parts = (select(count, split, limit, share, shuffle) for split in ("all", "search", "held_out"))
    assert sorted(parts[0] + parts[1]) == whole and len(set(whole)) == min(count, limit or count)
    assert len(parts[1]) == int(len(whole) * share)


def test_files_as_people_save_them():
    Path("clean.txt").write_text("\n\n".join(DOCUMENTS))
    Path("windows.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(DOCUMENTS) + "\r\n").encode())
    roles = {"user": "human", "assistant": "GPT", "system": "System"}
    shared = [{"conversations": [{"from": roles[m["role"]], "value": m["content"]} for m in chat]} for chat in CHATS]
    Path("windows.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(map(json.dumps, shared))).encode())
    Path("list.json").write_text(json.dumps(CHATS, indent=2))
    files = ("clean.txt", "chat.jsonl"), ("windows.txt", "windows.jsonl"), ("clean.txt", "list.json")
    first, *others = (score("a", "--text", text, "--chat", chat, "--max-length", 80) for text, chat in files)
    assert others == [first, first]


def test_what_cannot_be_compared_gets_a_warning():
    write_llama("broken", extra={NORM: torch.full((16,), torch.nan)})
    outcome = succeeds("eval", "broken", "--against", "a", "--text", "text.jsonl", "--json")
    assert "broken gives NaN" in outcome.err and outcome.json["scores"]["broken"]["text.kl"]["value"] is None
    write_llama("pairs", added=["a b"])
    assert "compare text.bits_per_byte" in succeeds("eval", "a", "pairs", "--text", "text.jsonl").err
    write_llama("reordered", words=(*WORDS[:3], *"edcba"))
    assert "number their tokens differently" in refused("eval", "reordered", "--against", "a", "--text", "text.jsonl")


def test_other_shapes_of_the_same_data():
    parts = [[m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat] for chat in CHATS]
    renamed = [[m | {"role": m["role"].replace("assistant", "chatgpt")} for m in chat] for chat in CHATS]
    for name, chats in {"parts.jsonl": parts, "renamed.jsonl": renamed, "lines.json": CHATS}.items():
        assert read_chats(write_lines(name, chats)) == CHATS
    Path("one.json").write_text(json.dumps({"messages": CHATS[0]}, indent=2))
    Path("compact.json").write_text(json.dumps(CHATS) + "\n")
    assert read_chats("one.json") == CHATS[:1] and read_chats("compact.json") == CHATS
    assert read_passages(Path("text.jsonl").rename("text.ndjson"), 2048) == DOCUMENTS
    with pytest.raises(ws.WeightsmithError, match=r"line 2 has '.ud83d', which is half a character"):
        read_passages(write_lines("cut.jsonl", ["a", "b \ud83d"]), 2048)
    (warning,) = ws.evaluate("a", chat=[[*CHATS[0], {"role": "asistant", "content": "a"}]]).warnings
    assert "messages by asistant are not scored" in warning
    assert "--chat takes one file" in refused("eval", "a", "--chat", "chat.jsonl", "--chat", "one.json")
    assert split_tasks(["a, b", "c", write_lines("d,e.yaml", [])]) == ["a", "b", "c", "d,e.yaml"]


def test_a_missing_config_can_be_supplied():
    ws.open("a").save("bare.safetensors")
    line = "bare.safetensors", "--text", "text.jsonl"
    assert "Supply one with --config" in refused("eval", *line)
    assert score(*line, "--config", "a")["bare.safetensors"]["text.loss"] == pytest.approx(compute_loss("a"), rel=1e-6)


def test_a_model_that_transformers_loads_with_a_warning_is_scored():
    head = torch.linspace(-1, 1, 128).reshape(8, 16)
    write_llama("loose", tied=True, extra={"lm_head.weight": head, "v_head.weight": head[:1] + 1})
    write_llama("oracle", tied=True, extra={"lm_head.weight": head})  # load_model allows no unexpected tensor
    found = ws.evaluate("loose", text=DOCUMENTS)
    assert found.scores["loose"]["text.loss"].value == pytest.approx(compute_loss("oracle"), rel=1e-6)
    assert found.warnings == ("loose is scored without v_head.weight, for which its config.json has no place",)
    write_llama("lacking", extra={NORM: None})
    message = refused("eval", "lacking", "--text", "text.jsonl")
    assert "does not fit its config.json" in message and NORM in message


def test_no_code_of_a_model_runs():
    Path("a/code.py").write_text("open('ran', 'w')")
    edit_json("a/config.json", model_type="own", architectures=["Own"], auto_map={"AutoConfig": "code.Config"})
    assert "never runs" in refused("eval", "a", "--text", "text.jsonl")
    edit_json("b/config.json", architectures=["LlamaForSequenceClassification"])
    assert "Only decoder-only" in refused("eval", "b", "--text", "text.jsonl")


def test_refusals_come_before_any_model_is_loaded(monkeypatch):
    monkeypatch.setattr(LoadedModel, "load", lambda *_: pytest.fail("loaded before the checks"))
    Path("empty.txt").write_text(" \n")
    Path("wide.txt").write_text("a b", encoding="utf-16")
    Path("cut.jsonl").write_text('{"text": "a"}\n{"text": "b')
    write_lines("unanswered.jsonl", [CHATS[0], CHATS[0][:1]])
    (ws.open("a") - ws.open("b")).save("delta")
    for line, message in {
        "a": "Give --text, --chat or --task",
        "a --text empty.txt": "empty.txt holds no text",
        "a --chat empty.txt": "empty.txt holds no chat",
        "a --text absent.txt": "absent.txt is not a file",
        "a --text wide.txt": "Save it as UTF-8",
        "a --text cut.jsonl": "cut.jsonl, line 2 is not valid JSON",
        "a --text chat.jsonl": "chats go to --chat",
        "a --chat text.jsonl": "line 1 has no list of messages",
        "a --chat unanswered.jsonl": "line 2 has no reply",
        "b --chat chat.jsonl": "none of the models has one",
        "a --text text.jsonl --limit 0": "--limit must be at least 1",
        "a --text text.jsonl --num-fewshot 2": "need --task",
        "a --task x --against b": "--against compares",
        "delta --text text.jsonl": "delta is a delta",
    }.items():
        assert message in refused("eval", *line.split())
    monkeypatch.setattr(memory, "available", lambda: memory.OVERHEAD + 25_000)  # enough for one of the two
    message = refused("eval", "a", "--against", "b", "--text", "text.jsonl")
    assert "Running a beside b" in message and "--dtype bfloat16 needs" in message
