"""The jobs whose outputs are pinned, and how an output is described.

A job is command lines, run among the awkward models. It writes to `out`, and may use `tmp` on the way.
"""

import hashlib
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import torch
import yaml
from safetensors import safe_open

from support import FIXTURES
from support.awkward import write_awkward_models
from support.cli import succeeds
from support.merging import DETERMINISTIC, recipe_of, write_recipe
from support.models import read_files, read_json
from support.paddle import PADDLE

RELEASE = FIXTURES / "release"
OUTPUTS, VALUES = RELEASE / "outputs.json", RELEASE / "values.npz"
SAMPLE = 128  # values of a tensor; the awkward models have no larger one

_EXPERTS = ("apart", "fused", "mixtral")
_KINDS = ("bf16", "tied", "copy", "fp8", *_EXPERTS)
_PRUNED = {"a": {"weight": 0.5, "density": 0.3}, "b": {"weight": 0.8, "density": 0.6}}
_RANDOM = ("dare_linear", "dare_ties", "della_linear", "della")


CARD = "README.md"  # prose, which may be reworded


def _ties(base, *models, **settings):
    return recipe_of("ties", {model: {} for model in models}, base, weight=0.7, density=0.5) | settings


def _stack(*ranges, **settings):
    slices = [{"sources": [{"model": model, "layer_range": [start, end]}]} for model, start, end in ranges]
    return {"merge_method": "passthrough", "slices": slices} | settings


def _large(method):
    models = {f"large-{name}.safetensors": own for name, own in _PRUNED.items()}
    return recipe_of(method, models, "large-base.safetensors")


_TOKENS = {
    "a": {"source": "chat", "force": True},
    "<new>": {"source": {"kind": "model_token", "model": "reordered", "token": "b"}},
    "<zero>": {"source": {"kind": "zero"}},
}
_GRADIENTS = [{"filter": "self_attn", "value": [0.2, 0.9]}, {"filter": "mlp", "value": 0.4}, {"value": [1, 0.5]}]
RECIPES = {
    **DETERMINISTIC,
    **{method: recipe_of(method, _PRUNED, "base") for method in _RANDOM},
    **{f"large-{method}": _large(method) for method in ("ties", "breadcrumbs", "dare_ties", "della")},
    **{kind: _ties(f"{kind}-base", f"{kind}-a", f"{kind}-b") for kind in _KINDS},
    "fp8-and-bf16": _ties("fp8-base", "fp8-a", "bf16-b"),
    "half-tied": _ties("base", "tied-a", "copy-b"),
    "tied-base": _ties("tied-base", "a", "copy-b"),
    "apart-and-fused": _ties("apart-base", "fused-a", "apart-b"),
    "fused-and-apart": _ties("fused-base", "fused-a", "apart-b"),
    "dare-experts": recipe_of("dare_ties", {"apart-a": {}, "fused-b": {}}, "apart-base", weight=1, density=0.5),
    "dare-tied": recipe_of("dare_ties", {"tied-a": {}, "copy-b": {}}, "tied-base", weight=1, density=0.5),
    "surplus": _ties("surplus", "b", "c"),
    "vocabularies": _ties("base", "chat", "reordered", "padded"),
    "reserved": _ties("reserved-base", "reserved-a", "chat"),
    "union": _ties("base", "chat", "reordered", "grown", tokenizer_source="union"),
    "tied-union": _ties("tied-base", "tied-chat", "tied-a", tokenizer_source="union", chat_template="auto"),
    "tokens": _ties("base", "chat", "reordered", tokenizer={"tokens": _TOKENS, "pad_to_multiple_of": 16}),
    "tokenizer-of-a-model": _ties("base", "chat", "reordered", tokenizer={"source": "reordered"}),
    "template": _ties("base", "a", "b", chat_template="chatml", out_dtype="float16"),
    "gradients": recipe_of("task_arithmetic", {"a": {"weight": _GRADIENTS}, "b": {"weight": 0.3}}, "base"),
    "adapters": _ties("base", "base+lora", "a+saved-lora"),
    "stack": _stack(("a", 0, 2), ("b", 1, 2), ("c", 0, 1)),
    "tied-stack": _stack(("tied-a", 0, 2), ("tied-b", 0, 2), dtype="bfloat16"),
    "experts-stack": _stack(("apart-a", 1, 2), ("fused-b", 0, 2)),
    "slices": {
        "merge_method": "linear",
        "slices": [
            {"sources": [{"model": "a", "layer_range": [0, 2]}, {"model": "b", "layer_range": [0, 2]}]},
            {"sources": [{"model": "c", "layer_range": [0, 1]}, {"model": "a", "layer_range": [1, 2]}]},
        ],
        "parameters": {"weight": [0.3, 0.6], "normalize": False},
    },
    "documents": yaml.safe_dump_all([_ties("base", "a", "b", name="first"), _ties("base", "first", "c")]),
}

_NO_ROWS = "--exclude '*embed_tokens*' --exclude 'lm_head*'"
JOBS = {
    **{f"merge/{name}": f"merge {name}.yml -o out" for name in RECIPES},
    **{f"merge/{method}-seeded": f"merge {method}.yml --seed 7 -o out" for method in _RANDOM},
    "merge/excluded": "merge ties.yml --exclude '*norm*' --exclude '*layers.1.mlp*' -o out",
    "merge/excluded-experts": "merge apart.yml --exclude '*experts.down_proj' -o out",
    "merge/bare": "merge ties.yml --no-copy-tokenizer --no-write-model-card -o out",
    **{f"chat-vector/{kind}": f"chat-vector {kind}-a --chat {kind}-b --base {kind}-base -o out" for kind in _KINDS},
    **{
        f"chat-vector/{subject}": f"chat-vector {subject} --chat chat --base base --scale 0.7 -o out"
        for subject in ("a", "grown", "padded", "reordered", "surplus", "pickled", "tied-a", "copy-a")
    },
    "chat-vector/tied-chat": "chat-vector tied-a --chat tied-chat --base copy-base -o out",
    "chat-vector/reserved": "chat-vector reserved-a --chat chat --base reserved-base -o out",
    "chat-vector/excluded": f"chat-vector a --chat chat --base base {_NO_ROWS} --exclude '*norm*' -o out",
    "chat-vector/token-rows": f"chat-vector a --chat chat --base base {_NO_ROWS} --chat-token-rows -o out",
    "calc/sharded": "calc 'x + 0.3*(y - z) - (w - z)/7' x=a y=b z=base w=c --max-shard-size 2kB -o out",
    "calc/files-from": "calc '(x + y)/2' x=bf16-a y=chat --files-from y --dtype float16 -o out",
    "calc/float64": "calc '0.1*x + 0.9*y' x=a y=grown --dtype float64 -o out",
    "calc/one-file": "calc '0.3*x + 0.7*y' x=large-a.safetensors y=large-b.safetensors -o out/one.safetensors",
    "calc/incomplete": "calc '(x + y)/2' x=b y=incomplete --exclude model.norm.weight -o out",
    "calc/delta": "calc 'x - y' x=chat y=base -o out",
    "calc/tied-delta": "calc 'x - y' x=tied-a y=copy-base -o out",
    "calc/with-delta": "calc 'x - y' x=chat y=base -o tmp; calc 'x + 0.8*d' x=reordered d=tmp -o out",
    "calc/applied-delta": "calc 'x - y' x=chat y=base -o tmp; delta apply base tmp -o out",
    **{
        f"merge-adapter/{adapter}": f"merge-adapter {adapter} -o out"
        for adapter in ("lora", "saved-lora", "head-lora", "rows-lora", "rowless-lora", "dora", "pissa")
    },
    **{f"merge-adapter/{kind}": f"merge-adapter lora --base {kind}-a -o out" for kind in ("bf16", "copy", "fp8")},
    **{
        f"merge-adapter/{kind}-{adapter}": f"merge-adapter {adapter} --base {kind}-base -o out"
        for kind in ("tied", "copy")
        for adapter in ("head-lora", "saved-lora", "rows-lora", "rowless-lora")
    },
    **{f"merge-adapter/{kind}": f"merge-adapter experts-lora --base {kind}-a -o out" for kind in _EXPERTS},
    "merge-adapter/several": "merge-adapter saved-lora other-lora --weight 0.75 --weight -1 --base a -o out",
    "merge-adapter/qlora": "merge-adapter lora --base bf16-base --qlora nf4 -o out",
    **{
        f"merge-adapter/paddle-{case}": f"merge-adapter paddle/{case}/adapter --base paddle/{case}/base "
        f"--to {to} -o out"
        for case, to in (("lora", "hf"), ("lora_tied_qwen2", "paddle"), ("vera_pissa_fused", "paddle"))
    },
    **{
        f"extract-adapter/{tuned}": f"extract-adapter {tuned} --base {base} --rank 2 -o out/lora; "
        f"merge-adapter out/lora --base {base} -o out/merged"
        for tuned, base in (("a", "base"), ("chat", "base"), ("tied-a", "tied-base"), ("mixtral-a", "mixtral-base"))
    },
    "extract-adapter/excluded": f"extract-adapter a --base base --rank 1 {_NO_ROWS} --exclude '*norm*' -o out",
    **{
        f"delta/{format}-{target}": f"delta make {base} {target} --format {format} -o out/delta; "
        f"delta apply {base} out/delta -o out/restored"
        for format in ("exact", "additive")
        for base, target in (
            *((f"{kind}-base", f"{kind}-a") for kind in _KINDS),
            *(("base", target) for target in ("chat", "grown", "reordered", "surplus", "incomplete", "tied-b")),
        )
    },
    "delta/without-hashes": "calc 'x - y' x=a y=base -o tmp/d.safetensors; delta apply b tmp/d.safetensors -o out",
    "resize-vocab/added": "resize-vocab bf16-a --add-token '<gene>' --pad-token '<pad>' --pad-to-multiple 16 -o out",
    "resize-vocab/tokenizer": "resize-vocab a --tokenizer reordered -o out",
    **{
        f"resize-vocab/{model}": f"resize-vocab {model} --add-token '<new>' -o out"
        for model in ("tied-a", "copy-a", "fp8-a", "padded")
    },
    **{f"convert/{model}": f"convert {model} -o out" for model in ("pickled", "surplus", "copy-a", "fp8-a", "apart-a")},
    **{
        f"convert/{to.split()[0]}-{model}": f"convert {model} --to {to} -o out/there; convert out/there -o out/back"
        for to in ("deepspeed --pp 2 --tp 2", "paddle")
        for model in ("chat", "bf16-a", "tied-a", "copy-a")
    },
    "convert/other-degree": "convert grown --to deepspeed --tp 2 -o tmp; convert tmp --to deepspeed -o out",
    "convert/from-paddle": "convert paddle/vera_pissa_fused/base -o out",
}

# These depend on BLAS, an SVD or the machine's maths library, so their values are compared in place of a hash.
_INEXACT = re.compile(
    r"merge/(.*slerp|karcher|model_stock|arcee|sce)|extract-adapter|merge-adapter/(dora|pissa|paddle)"
)


def write_inputs():
    write_awkward_models()
    for name, recipe in RECIPES.items():
        write_recipe(recipe, f"{name}.yml")
    for case in ("lora", "lora_tied_qwen2", "vera_pissa_fused"):
        shutil.copytree(PADDLE / case, Path("paddle", case))


def run_job(name):
    """Returns a description of each file in `out`, and the values that the descriptions leave out."""
    for folder in ("out", "tmp"):
        shutil.rmtree(folder, ignore_errors=True)
        Path(folder).mkdir()
    for line in JOBS[name].split(";"):
        succeeds(*shlex.split(line), "--no-sync")
    values = [] if _INEXACT.match(name) else None
    files = {file: describe_file(Path("out", file), values) for file in sorted(read_files("out").keys() - {CARD})}
    return files, np.concatenate(values) if values else None


def describe_file(path, values=None):
    """A hash of what a reader finds in it, or the stable part of a record. Tensors go to `values`, if given."""
    if path.name == "weightsmith.json":
        return describe_record(read_json(path))
    match path.suffix:
        case ".safetensors":
            with safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in sorted(file.keys())}
                contents = {"format": (file.metadata() or {}).get("format"), "tensors": tensors}
        case ".pt":
            contents = torch.load(path, weights_only=True)
        case ".json":
            contents = read_json(path)
        case ".yml":
            contents = list(yaml.safe_load_all(path.read_text("utf-8")))
        case ".md":  # the prose of a card may change
            contents = yaml.safe_load(path.read_text("utf-8").split("---")[1])
        case ".wsdelta":  # its bytes depend on the version of zstd, so the job applies it
            return "present"
        case _:
            contents = path.read_bytes().hex()
    return _hash_json(_describe_contents(contents, values))


def _hash_json(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _describe_contents(contents, values, name=""):
    if isinstance(contents, dict):
        return {key: _describe_contents(value, values, key) for key, value in contents.items()}
    if not isinstance(contents, torch.Tensor):
        return contents
    flat, kind = contents.contiguous().reshape(-1), [str(contents.dtype), *contents.shape]
    if values is None:
        return [*kind, hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).hexdigest()]
    sample = flat.float().numpy()[np.linspace(0, len(flat) - 1, min(len(flat), SAMPLE)).round().astype(int)]
    values.append(np.abs(sample) if ".lora_" in name else sample)  # an SVD leaves the signs open
    return kind


def describe_record(record):
    """Without the notes, whose wording may change, and the fingerprints, which depend on who wrote the inputs."""

    def strip(step):
        if "operation" not in step:
            return {"name": step["name"]} | ({"history": strip(step["history"])} if "history" in step else {})
        return step | {"inputs": {role: strip(source) for role, source in step["inputs"].items()}}

    kept = {key: record[key] for key in ("format_version", "kind", "metadata")}
    if "hashes" in kept["metadata"]:  # long, and of no use to a reader of the pins
        kept["metadata"]["hashes"]["tensors"] = _hash_json(kept["metadata"]["hashes"]["tensors"])
    return kept | {"files": sorted(set(record["files"]) - {CARD}), "history": strip(record["history"])}


def find_breaks(pinned, actual, where=""):
    """Each place where `actual` lacks or changes what is pinned. It may add keys to any mapping."""
    if not (isinstance(pinned, dict) and isinstance(actual, dict)):
        return [] if pinned == actual else [f"{where} was {pinned!r} and is now {actual!r}"]
    breaks = [f"{where}/{key} is gone" for key in pinned if key not in actual]
    for key in pinned:
        breaks += find_breaks(pinned[key], actual[key], f"{where}/{key}") if key in actual else []
    return breaks


def write_pins(path, pins):
    """With one line for each entry of each section, so that a diff shows what changed."""

    def format_section(section):
        return ",\n".join(f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())

    sections = (f"  {json.dumps(name)}: {{\n{format_section(section)}\n  }}" for name, section in pins.items())
    path.write_text("{\n" + ",\n".join(sections) + "\n}\n", encoding="utf-8", newline="\n")
