"""Train adapters with mlx-lm on tiny models, and record the logits that mlx-lm gives with them loaded.

    python -m venv mlx && mlx/bin/pip install "mlx[cpu]" mlx-lm
    python scripts/make_mlx_fixtures.py mlx/bin/python                        # rewrites tests/fixtures/mlx
    python scripts/make_mlx_fixtures.py mlx/bin/python gemma2 qwen3_next ...  # only checks these model types

MLX runs in an environment of its own, so that the tests do not depend on it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
TOKENS = [3, 4, 5, 6, 7, 3, 5, 4]
SIZES = {"hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8, "num_key_value_heads": 2}
FIXTURES = {  # the model's settings, and the kinds of adapter
    "llama": ({"tie_word_embeddings": True, "attention_bias": True}, ("lora", "dora", "full")),
    "mixtral": ({"head_dim": 4}, ("lora", "full")),
    "gpt_oss": ({}, ("lora", "full")),
}
OLD_KEYS = {  # that mlx-lm needs, and transformers no longer writes
    "qwen3_moe": {"num_experts": 4, "head_dim": 8},
    "qwen3_next": {"full_attention_interval": 2},
    "gemma3_text": {"sliding_window_pattern": 2},
    "gpt2": {"n_ctx": 1024},
    "gpt_neox": {"rotary_emb_base": 10000, "rotary_pct": 0.25},
}


def train(folder, kinds):
    """Runs under MLX's Python."""
    from types import SimpleNamespace

    import mlx.core as mx
    from mlx_lm.lora import CONFIG_DEFAULTS, train_model
    from mlx_lm.models import gpt_oss
    from mlx_lm.tuner.utils import load_adapters
    from mlx_lm.utils import load_model

    class Examples(list):
        def process(self, tokens):
            return tokens, 0

    def sanitize(model, weights, original=gpt_oss.Model.sanitize):
        """mlx-lm expects gpt-oss's experts as released, with a row for each output, and splits them itself."""
        experts = [name for name in weights if name.endswith("_proj")]
        turned = {f"{name}.weight": weights.pop(name).swapaxes(1, 2) for name in experts}
        return original(model, weights | turned)

    gpt_oss.Model.sanitize = sanitize
    os.chdir(folder)
    logits = {"base": load_model(Path("base"))[0](mx.array([TOKENS]))}
    for kind in kinds:
        model = load_model(Path("base"))[0]
        layers = ("Linear", "SwitchLinear", "Embedding")
        inner = {name for layer in model.layers for name, m in layer.named_modules() if type(m).__name__ in layers}
        ends = [name for name, m in model.named_modules() if name.endswith(("embed_tokens", "lm_head", "wte"))]
        settings = {"model": "base", "fine_tune_type": kind, "adapter_path": kind, "num_layers": 1, "iters": 3}
        settings["lora_parameters"] = {"rank": 2, "scale": 3.0, "dropout": 0.0, "keys": [*sorted(inner), *ends]}
        settings |= {"batch_size": 1, "learning_rate": 0.03, "val_batches": 1}
        train_model(SimpleNamespace(**CONFIG_DEFAULTS | settings), model, Examples([TOKENS]), Examples([TOKENS]))
        logits[kind] = load_adapters(load_model(Path("base"))[0], kind).eval()(mx.array([TOKENS]))
    mx.save_safetensors("logits.safetensors", logits)


def make(python, folder, model_type, settings, kinds):
    from support.architectures import saved

    folder.mkdir(parents=True)
    os.chdir(folder)
    saved(model_type, **settings)
    Path("base/generation_config.json").unlink(missing_ok=True)
    config = json.loads(Path("base/config.json").read_text())
    # Some of mlx-lm's models read RoPE's settings only where transformers 4 wrote them.
    rope = config.get("rope_parameters") or {}
    config |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    config |= {"rope_scaling": rope} if rope.get("rope_type", "default") != "default" else {}
    config |= OLD_KEYS.get(model_type, {})
    Path("base/config.json").write_text(json.dumps(config, indent=2) + "\n")
    command = [python, __file__, "--train", str(folder), *kinds]
    subprocess.run(command, check=True, capture_output=True, text=True, env=os.environ | {"MLX_DISABLE_COMPILE": "1"})


def check(python, model_type):
    from support.mlx import measure_error

    for kind in ("lora", "full"):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                make(python, folder := Path(scratch, model_type), model_type, {}, [kind])
                outcome = f"error {measure_error(folder, kind):.1e}, and {measure_error(folder, None):.1e} without it"
            except subprocess.CalledProcessError as error:
                outcome = f"mlx-lm failed: {error.stderr.splitlines()[-1]}"
            except Exception as error:
                outcome = repr(error)
            os.chdir(TESTS)
        print(model_type, kind, outcome[:400], flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--train":
        train(sys.argv[2], sys.argv[3:])
    else:
        sys.path.insert(0, str(TESTS))
        python = os.path.abspath(sys.argv[1])
        for model_type in sys.argv[2:]:
            check(python, model_type)
        for model_type, (settings, kinds) in () if sys.argv[2:] else FIXTURES.items():
            shutil.rmtree(TESTS / "fixtures/mlx" / model_type, ignore_errors=True)
            make(python, TESTS / "fixtures/mlx" / model_type, model_type, SIZES | settings, kinds)
