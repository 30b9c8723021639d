"""Data in the tiny models' five words, and losses computed by transformers alone."""

import json
import random
from pathlib import Path

import torch

from support.models import TEMPLATE, load_model, load_tokenizer

CHAT = {"added": ["<im_start>", "<im_end>"], "template": TEMPLATE}


def draw_text(seed, words):
    return " ".join(random.Random(seed).choices("abcde", k=words))


DOCUMENTS = [draw_text(seed, 10 + 3 * seed) for seed in range(8)]
CHATS = [
    [{"role": role, "content": draw_text(f"{seed} {turn}", 2 + turn)} for turn, role in enumerate(roles)]
    for seed, roles in enumerate([("user", "assistant"), ("system", "user", "assistant", "user", "assistant")] * 4)
]


def write_lines(path, records):
    Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records), encoding="utf-8")
    return path


def write_data():
    write_lines("text.jsonl", ({"text": text} for text in DOCUMENTS))
    write_lines("chat.jsonl", ({"messages": chat} for chat in CHATS))


def write_task(name="pick", examples=24):
    """A multiple-choice task of lm-eval, in tasks/."""
    Path("tasks").mkdir(exist_ok=True)
    rows = ({"q": draw_text(n, 4), "options": ["a b", "c d", "e a"], "answer": n % 3} for n in range(examples))
    data = Path(write_lines(f"tasks/{name}.jsonl", rows)).resolve()
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(data.parent / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "options",
        "doc_to_target": "answer",
        "metric_list": [
            {"metric": "acc", "aggregation": "mean", "higher_is_better": True},
            {"metric": "brier_score", "aggregation": "brier_score", "higher_is_better": False},
        ],
    }
    Path(f"tasks/{name}.yaml").write_text(json.dumps(task))
    return f"tasks/{name}.yaml"


@torch.no_grad()
def list_losses(folder, documents=DOCUMENTS):
    """Each document's mean loss, as transformers computes it from labels, and the number of tokens it is a mean of."""
    model, tokenizer = load_model(folder, dtype=torch.float32), load_tokenizer(folder)
    batches = [tokenizer(text, return_tensors="pt")["input_ids"] for text in documents]
    return [(float(model(ids, labels=ids).loss), ids.shape[1] - 1) for ids in batches]


def compute_loss(folder, documents=DOCUMENTS):
    losses = list_losses(folder, documents)
    return sum(loss * count for loss, count in losses) / sum(count for _, count in losses)
