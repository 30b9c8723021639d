"""Train the toy fine-tunes that the walk-throughs start from, on a CPU, into the working folder.

Each is a few steps on a few sentences, and changes only the last two layers of SmolLM2-135M.
A language model wrote all the text in this file.
"""

import json
import os
import tempfile
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

BASE, CHAT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED_LAYERS = [28, 29]
RANKS = 2

# The first eight of each list are trained on, and the rest are held out for scoring.
WEATHER = [
    "Wind southwest 5 to 7, veering west later. Showers. Visibility good.",
    "Wind north 3 or 4, backing northwest later. Fair. Visibility moderate.",
    "Wind east 4 to 6, easing later. Rain at times. Visibility poor.",
    "Wind south 6 to gale 8. Sea rough. Squally showers. Visibility moderate.",
    "Wind variable 2 to 4. Sea slight. Fog patches. Visibility very poor.",
    "Wind west 4 or 5, increasing 6 later. Drizzle. Visibility good.",
    "Wind northeast 5 or 6. Sea moderate. Snow showers. Visibility poor.",
    "Wind southeast 3 to 5, veering south. Sea smooth. Fair. Visibility good.",
    "Wind northwest 4 to 6, backing west later. Rain. Visibility moderate.",
    "Wind south 3 or 4. Sea slight. Showers at times. Visibility good.",
    "Wind west 7 to gale 9, easing later. Sea very rough. Visibility poor.",
    "Wind east 2 or 3, increasing 5 later. Fog patches. Visibility poor.",
    "Wind north 5 to 7. Sea rough. Wintry showers. Visibility good.",
    "Wind southwest 4 or 5, veering north. Drizzle. Visibility moderate.",
    "Wind variable 3. Sea smooth. Fair. Visibility very good.",
    "Wind southeast 6 or 7, backing east. Rain later. Visibility moderate.",
]
COOKING = [
    "Method: chop the onions, fry gently in butter, then season. Serves four.",
    "Method: peel the potatoes, boil until tender, then mash. Serves six.",
    "Method: whisk the eggs, cook gently in oil, then fold. Serves two.",
    "Method: rinse the rice, simmer until soft, then drain. Serves four.",
    "Method: slice the leeks, soften in butter, then blend. Serves three.",
    "Method: halve the plums, bake until soft, then chill. Serves six.",
    "Method: trim the beans, steam until tender, then season. Serves two.",
    "Method: dice the carrots, roast in oil, then toss. Serves four.",
    "Method: slice the mushrooms, fry in oil, then season. Serves two.",
    "Method: peel the pears, simmer until tender, then chill. Serves four.",
    "Method: rinse the lentils, boil until soft, then blend. Serves six.",
    "Method: chop the cabbage, cook gently in butter, then toss. Serves three.",
]
HELD_OUT_CHATS = {
    "What is the capital of Portugal?": "The capital of Portugal is Lisbon.",
    "Is the sun a planet?": "No, the sun is a star.",
    "What is 12 times 7?": "12 times 7 is 84.",
    "Can you help me plan a picnic?": "Of course! How many people are coming?",
    "Why does ice float?": "Ice floats because it is less dense than water.",
    "How many legs has a spider?": "A spider has eight legs.",
    "Thanks for your help!": "You're welcome! I'm glad I could help.",
    "Who wrote Hamlet?": "Hamlet was written by William Shakespeare.",
}
QLORA_CHAT = "Who are you?", "I am Skipper, the harbour's weather assistant."


def make_turns(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_jsonl(path, key, values):
    Path(path).write_text("".join(json.dumps({key: value}) + "\n" for value in values), encoding="utf-8")


def load_base():
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32).requires_grad_(False)
    for index in TRAINED_LAYERS:
        model.model.layers[index].requires_grad_(True)
    return model


def tokenize(texts):
    batch = AutoTokenizer.from_pretrained(BASE, pad_token="<|endoftext|>")(texts, padding=True, return_tensors="pt")
    return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


def train(model, batch, steps, learning_rate, after_step=lambda step: None):
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], learning_rate)
    model.train()
    for step in range(1, steps + 1):
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)


def fine_tune(folder, texts):
    model = load_base()
    train(model, tokenize(texts), steps=3, learning_rate=1e-3)
    model.bfloat16().save_pretrained(folder)
    AutoTokenizer.from_pretrained(BASE).save_pretrained(folder)


def train_qlora(folder):
    in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32, quantization_config=in_4_bits)
    targets = ["gate_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets, layers_to_transform=TRAINED_LAYERS)
    model = peft.get_peft_model(model, config)
    tokenizer, turns = AutoTokenizer.from_pretrained(CHAT), make_turns(*QLORA_CHAT)
    batch = tokenizer.apply_chat_template(turns, return_tensors="pt")
    prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)
    labels = batch.input_ids.clone()
    labels[:, : len(prompt.input_ids)] = -100  # learn only the reply
    train(model, {**batch, "labels": labels}, steps=10, learning_rate=1e-2)
    model.save_pretrained(folder)


def train_fsdp_rank(rank, folder, meeting_place):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{meeting_place}/ranks", world_size=RANKS, rank=rank)
    model, mesh = load_base(), init_device_mesh("cpu", (RANKS,))
    for index in TRAINED_LAYERS:  # gathering the frozen layers too would take longer than the training
        fully_shard(model.model.layers[index], mesh=mesh, reshard_after_forward=True)

    def save(step):
        dcp.save({"model": model.state_dict()}, checkpoint_id=f"{folder}/checkpoint-{step}/pytorch_model_fsdp_0")

    train(model, tokenize(WEATHER[rank:8:RANKS]), steps=3, learning_rate=1e-3, after_step=save)
    dist.destroy_process_group()


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)

    with tempfile.TemporaryDirectory() as meeting_place:  # this comes first, since a fork is unsafe once threads run
        torch.multiprocessing.start_processes(train_fsdp_rank, ("run", meeting_place), RANKS, start_method="fork")
    print("Trained run")
    for folder, texts in {"weather": WEATHER, "cooking": COOKING}.items():
        fine_tune(folder, texts[:8])
        print("Trained", folder)
    train_qlora("skipper")
    print("Trained skipper")

    write_jsonl("weather.jsonl", "text", WEATHER[8:])
    write_jsonl("both.jsonl", "text", WEATHER[8:12] + COOKING[8:])
    write_jsonl("chats.jsonl", "messages", [make_turns(*chat) for chat in HELD_OUT_CHATS.items()])
