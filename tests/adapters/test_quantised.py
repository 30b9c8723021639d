"""Quantised bases, against bitsandbytes and torch."""

from pathlib import Path

import pytest
import torch
import transformers
from bitsandbytes import functional

import weightsmith as ws
from support.adapters import TOLERANCE, adapted, merged, outputs, relative_error, write_lora
from support.architectures import tiny_model
from support.cli import refused, succeeds
from support.models import (
    QUERY,
    assert_same_tensors,
    load_model,
    read_json,
    read_tensors,
    write_json,
    write_llama,
    write_tensors,
)
from weightsmith.formats.quantised.four_bit import round_trip

pytestmark = pytest.mark.filterwarnings("ignore")

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def as_torch(values):
    return torch.from_numpy(values.astype("float32"))


def quantised(weight, kind, double=False, storage=torch.uint8):
    codes, state = functional.quantize_4bit(weight, quant_type=kind, compress_statistics=double, quant_storage=storage)
    stored = {QUERY: codes} | {f"{QUERY}.{key}": value for key, value in state.as_dict(packed=True).items()}
    return stored, functional.dequantize_4bit(codes, state)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("shape", "storage"), [((67, 301), torch.uint8), ((64, 320), torch.bfloat16)])
def test_four_bits_match_bitsandbytes_exactly(shape, storage, kind, double, dtype):
    torch.manual_seed(0)
    stored, expected = quantised(torch.randn(shape).to(dtype), kind, double, storage)
    write_tensors("base", stored)
    model = ws.open("base")
    assert list(model) == [QUERY] and model[QUERY].dtype.name == str(dtype).removeprefix("torch.")
    assert torch.equal(as_torch(model[QUERY].read(dtype="float32")), expected.float())
    for box in [(slice(3, 9), slice(7, 200)), (slice(63, 64), slice(1, 2))]:
        assert torch.equal(as_torch(model[QUERY].read(box)), expected[box].float())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_the_round_trip_matches_bitsandbytes(kind, dtype):
    torch.manual_seed(0)
    weight = torch.randn(67, 301).to(dtype)
    weight[1] = 0
    write_tensors("base", {QUERY: weight})
    tensor = ws.open("base")[QUERY]
    single, double = (quantised(weight, kind, double)[1].float() for double in (False, True))
    assert torch.equal(as_torch(round_trip(tensor, kind).read()), single)
    # Its CPU kernel picks the scales' codes from a coarse table, so a few fall to the other neighbour.
    assert (as_torch(round_trip(tensor, f"{kind}-double").read()) - double).norm() < 0.2 * (single - double).norm()


def in_four_bits(kind="nf4", **options):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, **options)
    return transformers.AutoModelForCausalLM.from_pretrained("base", quantization_config=config, device_map="cpu")


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("is_stored_quantised", [False, True])
def test_qlora_gives_the_logits_of_training(model_type, is_stored_quantised):
    import peft

    # With AVX-512, bitsandbytes dequantises wrongly unless each row is whole blocks of 64.
    sizes = ("n_embd", "n_inner") if model_type == "gpt2" else ("hidden_size", "intermediate_size")
    tiny_model(model_type, head_dim=16, **dict.fromkeys(sizes, 64)).save_pretrained("base")
    model = in_four_bits(bnb_4bit_use_double_quant=is_stored_quantised)
    model.save_pretrained("quantised")
    for module in model.modules():  # that path computes in bfloat16
        module.support_avx512bf16_for_cpu = False
    before = outputs(model)
    model = adapted(model, peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "c_proj"]))
    model.save_pretrained("adapter")
    result = merged(base="quantised") if is_stored_quantised else merged(qlora="nf4")
    assert relative_error(outputs(result), outputs(model), before) < TOLERANCE
    assert "quantization_config" not in read_json("merged/config.json")


def test_what_qlora_cannot_do():
    write_llama("plain")
    write_llama("base", extra=quantised(torch.randn(16, 16), "nf4")[0])
    write_lora("lora", {QUERY.removesuffix(".weight"): (16, 16)}, init_lora_weights="olora")
    assert "not quantised" in refused("merge-adapter", "lora", "--base", "base")
    assert "4 bits already" in refused("merge-adapter", "lora", "--base", "base", "--qlora", "nf4")
    assert "Unknown 4-bit type" in refused("merge-adapter", "lora", "--base", "plain", "--qlora", "int4")


@pytest.mark.parametrize(
    ("settings", "suffix", "grid", "block"),
    [
        ({"quant_method": "fp8", "weight_block_size": [6, 10]}, "_scale_inv", (3, 2), (6, 10)),
        ({"quant_method": "fp8", "weight_block_size": [8, 4]}, "_scale_inv", (2, 4), (8, 4)),
        ({"quant_method": "fp8"}, "_scale", (), (16, 16)),
        ({"quant_method": "fbgemm_fp8"}, "_scale", (16, 1), (1, 16)),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "_scale", (1,), (16, 16)),
    ],
)
def test_fp8_is_multiplied_by_its_scales_in_every_command(settings, suffix, grid, block):
    codes, scales = (50 * torch.randn(16, 16)).to(torch.float8_e4m3fn), torch.rand(grid)
    extra = {QUERY: codes, QUERY + suffix: scales, QUERY.replace("weight", "input_scale"): torch.ones(1)}
    write_llama("base", dtype=torch.bfloat16, extra=extra, config={"quantization_config": settings})
    spread = torch.atleast_2d(scales).repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:16, :16]
    succeeds("convert", "base", "-o", "out")
    assert_same_tensors({QUERY: read_tensors("out")[QUERY]}, {QUERY: (codes.float() * spread).bfloat16()})
    assert load_model("out").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("settings", "extra", "message"),
    [
        ({"quant_method": "hqq"}, {}, "hqq"),
        ({"quant_method": "compressed-tensors", "format": "sparse-24-bitmask"}, {}, "sparse-24-bitmask"),
        ({"quant_method": "gptq"}, {"a.B": torch.ones(2, 2, dtype=torch.int32)}, "gptq"),
        ({"quant_method": "mxfp4"}, {"a.blocks": torch.ones(2, 2, dtype=torch.uint8)}, "mxfp4"),
        ({"group_size": 64, "bits": 4}, {QUERY: torch.ones(16, 2, dtype=torch.int32)}, "MLX"),
        (None, {"a.qweight": torch.ones(2, dtype=torch.int32)}, "GPTQ"),
        ({"quant_method": "bitsandbytes"}, {"a.SCB": torch.ones(2)}, "int8"),
        ({"quant_method": "bitsandbytes"}, {QUERY: torch.ones(128, 1, dtype=torch.uint8)}, "no scales"),
        ({"quant_method": "fp8"}, {QUERY: torch.ones(16, 16).to(torch.float8_e4m3fn)}, "no scales"),
        (None, {QUERY: torch.ones(16, 16).to(torch.float8_e4m3fn), f"{QUERY}_scale": torch.ones(3, 3)}, "grid"),
        (None, quantised(torch.ones(16, 16), "nf4")[0] | {f"{QUERY}.absmax": torch.ones(3)}, "does not agree"),
    ],
)
def test_other_schemes_are_refused_by_name(settings, extra, message):
    write_llama("base", extra=extra, config={"quantization_config": settings})
    assert message in refused("convert", "base", "-o", "out")


LAYER = QUERY.removesuffix(".weight")
CODES = torch.arange(256.0).reshape(16, 16).to(torch.float8_e4m3fn)
FP8 = {QUERY: CODES, f"{QUERY}_scale": torch.tensor(0.5)}


def find_notes(report, name):
    return [note["text"] for note in report["notes"] if name in note["names"]]


def test_parameters_that_end_like_activation_scales_are_kept():
    names = "model.layers.0.altup.correct_output_scale", "model.per_layer_input_scale", "model.router_input_scale"
    parameters = {name: torch.randn(16) for name in names}
    write_llama("base", extra=FP8 | parameters, config={"quantization_config": {"quant_method": "fp8"}})
    succeeds("convert", "base", "-o", "out")
    assert_same_tensors({name: read_tensors("out")[name] for name in names}, parameters)


def test_every_tensor_that_dequantising_removes_is_named_with_its_rule():
    dropped = [f"{LAYER}.input_scale", f"{LAYER}.input_scale_ub", "model.layers.0.self_attn.k_scale"]
    four_bits = {name.replace(".0.", ".1."): t for name, t in quantised(torch.randn(16, 16), "nf4")[0].items()}
    stored = write_llama("base", extra=FP8 | four_bits | {name: torch.ones(1) for name in dropped})
    report = succeeds("convert", "base", "-o", "out", "--json").json
    gone = stored.keys() - read_tensors("out").keys()
    assert len(gone) == 7
    for name in gone:
        (text,) = find_notes(report, name)
        assert ("so dropped" if name in dropped else "used up") in text


@pytest.mark.parametrize("place", ["hf_quant_config.json", "compression_config"])
@pytest.mark.parametrize("has_codes", [True, False])
def test_a_declaration_goes_with_the_scales(place, has_codes):
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized" if has_codes else "dense"}
    write_llama("base", extra=FP8 if has_codes else {}, config={} if "." in place else {place: settings})
    if "." in place:
        write_json(Path("base", place), {"quantization": {"quant_algo": "FP8" if has_codes else None}})
    report = succeeds("convert", "base", "-o", "out", "--json").json
    assert (Path("out", place).exists() or place in read_json("out/config.json")) != has_codes
    if has_codes:
        assert find_notes(report, place) and torch.equal(read_tensors("out")[QUERY], CODES.float() / 2)


def test_codes_with_unknown_scales_can_only_be_copied():
    stored = write_llama("base", extra={QUERY: CODES, f"{LAYER}.scale_weight": torch.tensor(0.5)})
    write_llama("plain", extra={f"{LAYER}.scale_weight": torch.tensor(0.5)})
    for command in (("convert", "base", "--dtype", "bfloat16"), ("calc", "(a + b)/2", "a=plain", "b=base")):
        assert f"no scales that weightsmith knows for {QUERY}" in refused(*command, "-o", "out")
    succeeds("convert", "base", "-o", "out")
    assert_same_tensors(read_tensors("out"), stored)


def test_plain_fp8_weights_are_cast():
    write_llama("base", extra={QUERY: CODES})
    succeeds("convert", "base", "--dtype", "float32", "-o", "out")
    assert torch.equal(read_tensors("out")[QUERY], CODES.float())


@pytest.mark.parametrize("inner", [4, 8, 6])
def test_llama_4s_fbgemm_scales_belong_to_the_outputs(inner):
    """In the shapes of transformers' FbgemmFp8Llama4TextExperts, whose kernels scale each output."""
    shapes = {"down_proj": [(2, inner, 4), (2, 4, 1)], "gate_up_proj": [(2, 4, 2 * inner), (2, 1, 2 * inner)]}
    stored, expected = {}, {}
    for part, (shape, grid) in shapes.items():
        name = f"model.layers.0.feed_forward.experts.{part}"
        codes, scales = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(grid)
        stored |= {name: codes, f"{name}_scale": scales}
        expected[name] = codes.float() * scales.reshape(2, 1, -1)
    write_llama("base", extra=stored, config={"quantization_config": {"quant_method": "fbgemm_fp8"}})
    model = ws.open("base")
    assert_same_tensors({name: as_torch(model[name].read()) for name in expected}, expected)
