"""Reading and writing quantised folders. The oracles are the real libraries' outputs, and decoders in plain Python."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import weightsmith as ws
from support.architectures import tiny_model
from support.cli import refused, succeeds
from support.gguf_models import compute_logits, measure_error, read_file, write_byte_tokenizer, write_family
from support.jobs import without_record
from support.models import read_json, read_tensors, write_json, write_tensors
from weightsmith.codecs import groups
from weightsmith.codecs.packing import Packing
from weightsmith.tensors.stored import constant

FIXTURES = Path(__file__).parent.parent / "fixtures/quantised"
NAMES = sorted(path.name for path in FIXTURES.iterdir() if path.is_dir())
KEPT = [name for name in NAMES if not name.startswith("mlx")]
QUERY, KEY, DOWN = (f"model.layers.0.{name}_proj" for name in ("self_attn.q", "self_attn.k", "mlp.down"))
IDS = list(range(1, 33))


def as_bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def read_weight(folder, module):
    return ws.open(folder)[f"{module}.weight"].read(dtype=np.float32)


def write_lora(base, modules, spread):
    """An update with this spread, relative to the weight's. Return it for each module."""
    generator, tensors, updates = torch.Generator().manual_seed(0), {}, {}
    for module in modules:
        weight = read_weight(base, module)
        up, down = (torch.randn(shape, generator=generator) for shape in ((len(weight), 4), (4, weight.shape[1])))
        up *= spread * float(weight.std()) / 2
        tensors |= {f"base_model.model.{module}.lora_{part}.weight": t for part, t in (("A", down), ("B", up))}
        updates[module] = (up @ down).numpy()
    write_tensors("adapter", tensors)
    Path("adapter/model.safetensors").rename("adapter/adapter_model.safetensors")
    write_json("adapter/adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 4})
    return updates


def merge(base, run=succeeds, output="out"):
    return run("merge-adapter", "adapter", "--base", base, "--quantize", "keep", "-o", output)


def load(folder, **options):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not info["missing_keys"] and not info["mismatched_keys"]
    return model


@pytest.mark.parametrize("name", NAMES)
def test_every_fixture_decodes_to_its_expected_bytes(name):
    model = ws.open(FIXTURES / name)
    for weight, expected in read_json(FIXTURES / f"{name}.expected.json").items():
        values = model[weight].read(dtype=expected["dtype"])
        assert (list(values.shape), hashlib.sha256((values.astype(np.float32) + 0).tobytes()).hexdigest()) == (
            expected["shape"],
            expected["sha256"],
        )
        box = (*[slice(1, 3)] * (values.ndim - 2), slice(5, 61), slice(7, 45))
        assert np.array_equal(model[weight].read(box, expected["dtype"]), values[box])


@pytest.mark.parametrize("name", NAMES)
def test_a_dequantised_folder_claims_nothing_else_and_loads(name):
    report = ws.convert(FIXTURES / name).save("out", sync=False)
    assert not report.warnings and set(without_record(report.files)) == {"model.safetensors", "config.json"}
    assert not [key for key in read_json("out/config.json") if "quant" in key]
    assert load("out").state_dict().keys() >= read_tensors("out").keys()
    assert not ws.inspect(FIXTURES / name).problems


def pack_by_hand(codes, bits, per_word=None):
    """Pack each row into int32 words with Python's own integers."""
    rows = []
    for row in codes.tolist():
        places = [i // per_word * 32 + i % per_word * bits if per_word else i * bits for i in range(len(row))]
        number = sum(code << place for code, place in zip(row, places, strict=True))
        rows.append(np.frombuffer(number.to_bytes(4 * -(-(places[-1] + bits) // 32), "little"), np.int32))
    return np.array(rows)


def write_one_layer(tensors, settings):
    write_tensors("model", {f"layer.{name}": torch.from_numpy(np.ascontiguousarray(t)) for name, t in tensors.items()})
    write_json("model/config.json", {"quantization_config": settings})


def draw_layer(seed, bits):
    generator = np.random.default_rng([seed, bits])
    rows, columns, size = (int(generator.integers(*bounds)) for bounds in ((33, 70), (33, 200), (3, 80)))
    shape = rows, -(-columns // size)
    codes, zeros = (generator.integers(0, 1 << bits, shape) for shape in ((rows, columns), shape))
    indices = generator.permutation(np.arange(columns) // size) if seed % 2 else np.arange(columns) // size
    scales = generator.uniform(0.01, 0.1, shape).astype(np.float16)
    return (
        codes,
        zeros,
        scales,
        indices.astype(np.int32),
        size,
        (codes - zeros[:, indices]) * scales.astype(float)[:, indices],
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_of_any_width_group_size_and_edge(bits, seed):
    codes, zeros, scales, indices, size, expected = draw_layer(seed, bits)
    stored = pack_by_hand((zeros.T - (seed < 2 and bits == 3)) % (1 << bits), bits)
    if seed < 2 and bits != 3:
        stored = (stored.astype(np.int64) - pack_by_hand(np.ones((1, 32 // bits), int), bits)).astype(np.int32)
    tensors = {"qweight": pack_by_hand(codes, bits).T, "qzeros": stored, "scales": scales.T, "g_idx": indices}
    version = "gptq" if seed < 2 else "gptq_v2"
    write_one_layer(tensors, {"quant_method": "gptq", "bits": bits, "group_size": size, "checkpoint_format": version})
    np.testing.assert_allclose(read_weight("model", "layer"), expected, 1e-6)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("bits", range(2, 9))
def test_packed_integers_of_any_width_group_size_and_edge(bits, seed):
    codes, zeros, scales, indices, size, expected = draw_layer(seed, bits)
    per_word, version = (32 // bits, "0.9.0") if seed < 2 else (None, "0.20.1")
    tensors = {"weight_packed": pack_by_hand(codes, bits, per_word), "weight_scale": scales, "weight_g_idx": indices}
    tensors |= {"weight_zero_point": pack_by_hand(zeros.T, bits, per_word).T, "weight_shape": np.array(codes.shape)}
    group = {"weights": {"num_bits": bits, "group_size": size, "type": "int", "symmetric": False}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "version": version}
    write_one_layer(tensors, settings | {"config_groups": {"group_0": group}})
    np.testing.assert_allclose(read_weight("model", "layer"), expected, 1e-6)
    packed = Packing(bits, np.dtype(np.int32), bool(per_word)).pack(constant(codes.astype(np.uint8)))
    assert np.array_equal(packed.read(), tensors["weight_packed"])


@pytest.mark.parametrize("element", groups.ENCODABLE)
def test_small_floats_round_as_ml_dtypes_does(element):
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = every[np.isfinite(every)][None]
    expected = values.clip(-element.largest, element.largest).astype(element.dtype).view(np.uint8)
    assert np.array_equal(groups.encode_floats(values, values.size, np.ones(1), element), expected)


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("gptq-4bit", {"quant_method": "hqq"}, "hqq"),
        ("gptq-4bit", {"checkpoint_format": "marlin"}, "marlin"),
        ("awq-gemm", {"version": "gemv"}, "gemv"),
        ("awq-gemm", None, "GPTQ or AWQ"),
        ("ct-w4a16", {"format": "marlin-24"}, "marlin-24"),
        ("ct-w4a16", {"config_groups": {"a": {"weights": {"num_bits": 8}}}}, "does not agree"),
        ("ct-w4a16", {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}, "transforms"),
        ("mlx-4bit", {"bits": 3}, "does not agree"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name(name, settings, named):
    config = read_json(shutil.copytree(FIXTURES / name, Path("model")) / "config.json")
    write_json(
        "model/config.json", config | {"quantization_config": settings and config["quantization_config"] | settings}
    )
    assert named in refused("convert", "model", "-o", "out")


@pytest.mark.parametrize("name", NAMES)
def test_no_part_of_a_weight_can_be_missing_or_misshapen_quietly(name):
    expected, tensors = dict(ws.open(FIXTURES / name)), read_tensors(FIXTURES / name)
    shutil.copytree(FIXTURES / name, "model", ignore=shutil.ignore_patterns("*.index.json"))
    for part in (part for part in tensors if "down_proj" in part and not part.endswith("_bias")):
        longer = torch.cat([tensors[part], tensors[part][:1]]) if tensors[part].dim() else None
        for changed in (None, longer):
            write_tensors("model", {key: t for key, t in (tensors | {part: changed}).items() if t is not None})
            try:
                report = ws.convert("model").save("out", overwrite=True, sync=False)
            except ws.WeightsmithError:
                continue
            assert report.warnings or all(
                np.array_equal(t.read(), expected[n].read()) for n, t in ws.open("out").items()
            ), part


def test_the_biases_of_zeros_that_autogptq_added_are_dropped():
    shutil.copytree(FIXTURES / "gptq-4bit", "model")
    write_tensors("model", read_tensors("model") | {f"{DOWN}.bias": torch.zeros(128), f"{QUERY}.bias": torch.ones(128)})
    assert [name for name in ws.open("model") if name.endswith(".bias")] == [f"{QUERY}.bias"]


@pytest.mark.parametrize(
    ("named", "given", "warns"), [("plain", "folded", True), ("folded", "plain", True), ("folded", "folded", False)]
)
def test_an_adapter_from_across_a_fold_gets_a_warning_that_says_so(named, given, warns):
    shutil.copytree(FIXTURES / "awq-gemm", "folded")
    succeeds("convert", FIXTURES / "ct-w8a8", "-o", "plain")
    write_lora("plain", [QUERY], 0.3)
    write_json(
        "adapter/adapter_config.json", read_json("adapter/adapter_config.json") | {"base_model_name_or_path": named}
    )
    assert ("folded scales" in succeeds("merge-adapter", "adapter", "--base", given, "-o", "out").err) == warns


def test_old_gptq_is_declared_by_its_side_file_alone():
    config = read_json(shutil.copytree(FIXTURES / "gptq-4bit", Path("model")) / "config.json")
    write_json("model/config.json", {key: value for key, value in config.items() if key != "quantization_config"})
    assert np.array_equal(read_weight("model", DOWN), read_weight(FIXTURES / "gptq-4bit", DOWN))


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_next", "gpt_oss"])
def test_mlxs_own_layouts_are_undone(model_type):
    """The folder is arranged as mlx-lm's `sanitize` does it, with one matrix in 8-bit codes that are exact."""
    tiny_model(model_type).save_pretrained("plain")
    plain, tensors = read_tensors("plain"), {}
    for name, tensor in plain.items():
        module, _, rest = name.partition(".experts.")
        if rest.startswith("0."):
            part = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}.get(old := rest.split(".")[1], old)
            tensors[f"{module}.switch_mlp.{part}.weight"] = torch.stack(
                [plain[f"{module}.experts.{e}.{old}.weight"] for e in range(4)]
            )
        elif rest and model_type == "gpt_oss":
            kind, rows = ("bias", tensor) if rest.endswith("bias") else ("weight", tensor.mT)
            parts = {"down": rows} if "down" in rest else {"gate": rows[:, ::2], "up": rows[:, 1::2]}
            tensors |= {
                f"{module}.experts.{part}_proj.{kind}": half.clone().contiguous() for part, half in parts.items()
            }
        elif not rest:
            is_shifted = model_type == "qwen3_next" and name.endswith("norm.weight") and "linear_attn" not in name
            tensors[name] = tensor.mT.contiguous() if "conv1d" in name else tensor + is_shifted
    codes, ones = torch.randint(0, 256, plain["lm_head.weight"].shape, dtype=torch.uint8), torch.ones(120, 1)
    plain["lm_head.weight"] = codes / 2 - 1
    tensors |= {"lm_head.weight": codes.view(torch.uint32), "lm_head.scales": ones / 2, "lm_head.biases": -ones}
    write_tensors("mlx", tensors)
    write_json("mlx/config.json", read_json("plain/config.json") | {"quantization": {"bits": 8, "group_size": 32}})
    assert not succeeds("convert", "mlx", "-o", "out").err
    torch.testing.assert_close(read_tensors("out"), plain)


@pytest.mark.parametrize("name", KEPT)
def test_keep_copies_what_does_not_change(name):
    assert "dequantised" not in succeeds("convert", FIXTURES / name, "--quantize", "keep", "-o", "out").out
    before, after = read_tensors(FIXTURES / name), read_tensors("out")
    assert {n: (t.dtype, as_bytes(t)) for n, t in after.items()} == {
        n: (t.dtype, as_bytes(t)) for n, t in before.items()
    }
    assert read_json("out/config.json") == read_json(FIXTURES / name / "config.json")
    assert {path.name for path in (FIXTURES / name).iterdir()} < {path.name for path in Path("out").iterdir()}


@pytest.mark.parametrize("name", [name for name in KEPT if name != "gptoss-mxfp4"])
def test_keep_encodes_a_large_update_in_the_bases_scheme(name):
    base = FIXTURES / name
    update = write_lora(base, [DOWN], 1.0)[DOWN]
    assert "quantised again" in merge(base).out
    before, after = read_tensors(base), read_tensors("out")
    assert {n: (t.dtype, t.shape) for n, t in after.items()} == {n: (t.dtype, t.shape) for n, t in before.items()}
    assert all(as_bytes(after[part]) == as_bytes(before[part]) for part in before if not part.startswith(DOWN))
    bound = 0.55 if "2bit" in name else 0.27 if "w3" in name else 0.04 if "8" in name.replace("e8m0", "") else 0.16
    assert measure_error(read_weight("out", DOWN), read_weight(base, DOWN) + update) < bound


@pytest.mark.parametrize("name", ["ct-w4a16", "ct-nvfp4", "awq-gemm", "modelopt-nvfp4", "fp8-block", "bnb-int8"])
def test_keep_leaves_a_small_update_in_16_bits_with_the_layers_fused_to_it(name):
    base = FIXTURES / name
    write_lora(base, [QUERY], 0.002)
    assert "left in 16 bits" in merge(base).out
    succeeds("merge-adapter", "adapter", "--base", base, "-o", "plain")
    before, after, plain = read_tensors(base), read_tensors("out"), read_tensors("plain")
    for module in (QUERY, KEY):
        assert [part for part in after if part.startswith(module)] == [f"{module}.weight"]
        assert torch.equal(after[f"{module}.weight"], plain[f"{module}.weight"])
        assert all(
            module in Path("out", file).read_text()
            for file in {"config.json", "hf_quant_config.json"} & {p.name for p in base.iterdir()}
        )
    assert all(as_bytes(after[part]) == as_bytes(before[part]) for part in before if part.startswith(DOWN))


@pytest.mark.parametrize("spread", [0.002, 1.0])
@pytest.mark.parametrize("name", [n for n in KEPT if n.startswith(("ct-", "fp8-", "bnb-")) and "old" not in n])
def test_the_real_libraries_read_what_keep_writes(name, spread):
    write_lora(FIXTURES / name, [QUERY], spread)
    merge(FIXTURES / name)
    options = (
        {"quantization_config": transformers.CompressedTensorsConfig(run_compressed=False)} if "ct-" in name else {}
    )
    succeeds("convert", "out", "-o", "plain")
    theirs, ours = load("out", **options), load("plain")
    if name == "bnb-int8":  # it stays quantised in memory
        assert measure_error(compute_logits(theirs, IDS), compute_logits(ours, IDS)) < 0.05
    else:
        assert all(torch.equal(theirs.state_dict()[key].to(t.dtype), t) for key, t in ours.state_dict().items())


def test_keep_refuses_what_it_cannot_do_and_names_a_way_out():
    write_lora(FIXTURES / "gptq-4bit", [QUERY], 0.01)
    assert "would survive" in (message := merge(FIXTURES / "gptq-4bit", refused)) and "Leave --quantize out" in message
    assert "cannot write a folder in the scheme" in merge(FIXTURES / "mlx-4bit", refused)
    succeeds("convert", FIXTURES / "gptq-4bit", "-o", "plain")
    assert "needs a quantised folder" in merge("plain", refused)


def test_an_attention_lora_on_gpt_oss_leaves_the_experts_byte_for_byte():
    base = FIXTURES / "gptoss-mxfp4"
    update = write_lora(base, [QUERY], 0.3)[QUERY]
    merge(base)
    before, after = read_tensors(base), read_tensors("out")
    assert [name for name in before if as_bytes(before[name]) != as_bytes(after[name])] == [f"{QUERY}.weight"]
    assert measure_error(read_weight("out", QUERY), read_weight(base, QUERY) + update) < 0.004
    assert load("out").config.model_type == "gpt_oss"


def test_changed_experts_of_gpt_oss_are_encoded_again():
    succeeds("calc", "4*a", f"a={FIXTURES / 'gptoss-mxfp4'}", "--quantize", "keep", "-o", "out")
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert f"{name}_blocks" in read_tensors("out")
    assert np.array_equal(ws.open("out")[name].read(), 4 * ws.open(FIXTURES / "gptoss-mxfp4")[name].read())


def test_mxfp4_experts_reach_gguf_without_loss():
    config = read_json(shutil.copytree(FIXTURES / "gptoss-mxfp4", Path("model")) / "config.json")
    write_byte_tokenizer("model")
    write_json("model/config.json", config | {"eos_token_id": 257})
    succeeds("resize-vocab", "model", "--quantize", "Q8_0", "-o", "model.gguf")
    assert read_file("model.gguf")[1]["blk.0.ffn_up_exps.weight"].type.name == "MXFP4"
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert np.array_equal(*(ws.open(path)[name].read(dtype=np.float32) for path in ("model", "model.gguf")))


@pytest.mark.parametrize("how", ["awq", "recipe", "saved"])
def test_arithmetic_with_folded_scales_is_refused(how):
    folded = shutil.copytree(FIXTURES / ("ct-w8a8" if how == "recipe" else "awq-gemm"), Path("folded"))
    if how == "recipe":
        Path("folded/recipe.yaml").write_text("stage:\n  modifiers:\n    SmoothQuantModifier: {}\n")
    if how == "saved":
        succeeds("convert", "folded", "-o", folded := "saved")
    succeeds("convert", FIXTURES / "ct-w8a8", "-o", "other")
    assert "folds scales" in refused("calc", "(a+b)/2", "a=other", f"b={folded}", "-o", "out")
    assert "folds scales" in refused("delta", "make", "other", folded, "--format", "additive", "-o", "out")
    assert ws.diff("other", folded).tensors
    write_lora(folded, [QUERY], 0.3)
    succeeds("merge-adapter", "adapter", "--base", folded, "-o", "tuned")
    succeeds("calc", "(a+b)/2", "a=tuned", f"b={folded}", "-o", "half")  # these two share their basis
    assert "folds scales" in refused("calc", "(a+b)/2", "a=half", "b=other", "-o", "out")


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_transformers_loads_fp8_with_the_values_that_torch_rounds_to(scheme, model_type):
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 384,
        "head_dim": 64,
        "moe_intermediate_size": 128,
        "num_hidden_layers": 1,
    }
    write_family("model", model_type, torch.bfloat16, **sizes)
    assert not succeeds("convert", "model", "--quantize", scheme.upper(), "-o", "out").err
    plain, stored = read_tensors("model"), read_tensors("out")
    assert {name for name, t in stored.items() if t.element_size() == 1} == {name for name in plain if "_proj" in name}
    weight = plain[f"{QUERY}.weight"].float()
    if scheme == "fp8":
        scales = wide = (weight.abs().amax(1, keepdim=True) / 448).bfloat16()
    else:
        scales = weight.reshape(2, 128, 2, 128).abs().amax((1, 3)) / 448
        wide = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    assert torch.equal(stored[f"{QUERY}.weight_scale" + "_inv" * (scheme != "fp8")], scales)
    assert as_bytes(stored[f"{QUERY}.weight"]) == as_bytes((weight / wide).clamp(-448, 448).to(torch.float8_e4m3fn))
    succeeds("convert", "out", "-o", "back")
    options = (
        {"quantization_config": transformers.CompressedTensorsConfig(run_compressed=False)} if scheme == "fp8" else {}
    )
    theirs = load("out", **options).state_dict()
    assert all(torch.equal(theirs[name].to(t.dtype), t) for name, t in load("back").state_dict().items())


def test_blocks_that_loaders_would_misread_stay_in_16_bits():
    write_family("model", "llama", hidden_size=256, intermediate_size=1024, num_key_value_heads=1, num_hidden_layers=1)
    succeeds("convert", "model", "--quantize", "fp8-block", "-o", "out")
    skipped = read_json("out/config.json")["quantization_config"]["modules_to_not_convert"]
    assert {QUERY, KEY, "lm_head"} <= set(skipped) and DOWN not in skipped
    write_family("narrow", "llama", hidden_size=192)
    assert "--quantize fp8" in refused("convert", "narrow", "--quantize", "fp8-block", "-o", "x")
    assert "needs a folder" in refused("convert", "narrow", "--quantize", "fp8", "-o", "x.safetensors")
