"""What the contract leaves out for PEFT's further types: refusals, older releases, parts of tensors, and draws."""

import pickle
import random
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from peft.tuners.oft.layer import OFTRotationModule
from peft.tuners.waveft.wavelet import Wavelet
from transformers.activations import ACT2FN

import weightsmith as ws
from support.adapters import TOLERANCE, adapted, outputs, relative_error
from support.architectures import saved
from support.cli import refused, succeeds
from support.gguf_models import write_family
from support.models import HEAD, edit_json, load_model, read_tensors, write_llama, write_tensors
from support.tuners import configure
from weightsmith.api.model import to_checkpoint
from weightsmith.operations.adapters.peft.tuners import TUNERS, list_unknown_options
from weightsmith.operations.adapters.peft.tuners.draws import TorchGenerator
from weightsmith.operations.adapters.peft.tuners.low_rank import ACTIVATIONS
from weightsmith.operations.adapters.peft.tuners.spectral import load_wavelets
from weightsmith.tensors import products
from weightsmith.tensors.stored import constant

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

MERGE = ("merge-adapter", "adapter", "--base", "base")
CONFIG, WEIGHTS = "adapter/adapter_config.json", "adapter_model.safetensors"
TARGETS = ["q_proj", "down_proj"]


def train(name, targets=TARGETS, model=None, **changes):
    if model is None:
        write_llama("base")
    model = adapted(model or load_model("base"), configure(name, targets, **changes))
    model.save_pretrained("adapter")
    return model


@pytest.mark.parametrize(
    "name",
    [
        *("OFT", "BOFT", "HRA", "ROAD 4", "GLORA", "DEFT", "GRALORA", "PEANUT deep", "MISS mini", "MISS bat", "C3A"),
        *("SHIRA", "PACA", "FOURIERFT", "WAVEFT db3", "OSF", "FROD", "RANDLORA", "VBLORA top weights", "UNILORA"),
    ],
)
def test_any_box_can_be_read_in_another_process_and_a_misshapen_tensor_is_refused(name):
    train(name, **({"rank_pattern": None} if name == "OSF" else {}))
    tensors, generator = to_checkpoint(ws.merge_adapter("base", "adapter")).tensors, random.Random(0)
    for tensor in (tensors[f"model.layers.1.{module}.weight"] for module in ("self_attn.q_proj", "mlp.down_proj")):
        whole, sent = tensor.read(), pickle.loads(pickle.dumps(tensor))
        for _ in range(4):
            box = tuple(slice(*sorted(generator.sample(range(size + 1), 2))) for size in tensor.shape)
            np.testing.assert_allclose(sent.read(box), whole[box], atol=1e-5)
    saved_tensors = read_tensors("adapter")
    for key in (key for key, tensor in saved_tensors.items() if "layers.0.mlp" in key):
        write_tensors("adapter", saved_tensors | {key: saved_tensors[key][None]}, WEIGHTS)
        with pytest.raises(ws.WeightsmithError, match="does not fit"):
            ws.merge_adapter("base", "adapter")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("BEFT", {}, "needs a bias"),
        ("PVERA", {"sample_at_inference": True}, "merge the mean"),
        ("RANDLORA", {"save_projection": False}, "depends on the machine"),
        ("FROD", {"save_projection": False}, "depend on the solver"),
        ("SUPERTUNING", {"save_precomputed_indices": False}, "depends on the device"),
        ("TINYLORA unsaved", {"u": 3}, "too few"),
        ("PEANUT", {"act_fn": "laplace"}, "merge_and_unload"),
        ("UNILORA", {"target_modules": ["q_proj", "lm_head"]}, "only by patterns"),
    ],
)
def test_options_that_the_files_do_not_determine_are_refused(name, changes, message):
    train(name, **changes)
    assert message in refused(*MERGE)


def save_state_dict(model, keep=lambda name: True):
    model.peft_config["default"].save_pretrained("save")
    torch.save({name: tensor for name, tensor in model.state_dict().items() if keep(name)}, "save/pytorch_model.bin")


@pytest.mark.parametrize("name", ["ADALORA", "OFT", "TINYLORA", "LN_TUNING"])
def test_a_whole_state_dict_is_its_own_base(name):
    write_llama("base")
    is_adalora = name == "ADALORA"
    config = peft.AdaLoraConfig(total_step=9, target_modules=TARGETS) if is_adalora else configure(name, TARGETS)
    save_state_dict(model := adapted(load_model("base"), config))
    Path("base").rename("moved")
    succeeds("merge-adapter", "save", "--config", "moved", "-o", "out")
    assert relative_error(outputs(load_model("out")), outputs(model), outputs(load_model("moved"))) < TOLERANCE
    other = write_llama("other", seed=1)
    assert "only the adapter was taken" in succeeds("merge-adapter", "save", "--base", "other", "-o", "out2").err
    assert torch.equal(read_tensors("out2")[HEAD], other[HEAD])


@pytest.mark.parametrize(
    ("name", "message"),
    [("TINYLORA", "no layer that uses it"), ("PVERA", "lacks pvera_A"), ("SHIRA", "lacks shira_indices")],
)
def test_a_save_of_only_the_trained_parameters_is_refused_if_the_update_needs_more(name, message):
    """The saved head alone would make the result differ from the base."""
    model = train(name, modules_to_save=["lm_head"])
    save_state_dict(model, {key for key, value in model.named_parameters() if value.requires_grad}.__contains__)
    assert message in refused("merge-adapter", "save", "--base", "base")


def test_a_second_adapter_in_a_state_dict_is_not_taken_for_a_part_of_the_base():
    model = train("OFT")
    model.add_adapter("second", configure("OFT", ["k_proj"]))
    save_state_dict(model)
    assert "several adapters" in refused("merge-adapter", "save", "--config", "base")


@pytest.mark.parametrize("name", ["LN_TUNING", "TINYLORA"])
def test_a_state_dict_with_another_adapter_name_is_refused_with_a_way_out(name):
    write_llama("base")
    model = peft.get_peft_model(load_model("base"), configure(name, TARGETS), adapter_name="mine")
    model.peft_config["mine"].save_pretrained("save")
    torch.save(model.state_dict(), "save/pytorch_model.bin")
    error = refused("merge-adapter", "save", "--base", "base")
    assert 'named "mine"' in error and "save_pretrained" in error


def test_alpha_is_not_asked_for_where_it_would_not_help():
    save_state_dict(train("OFT"))
    Path("save/adapter_config.json").unlink()
    assert "--alpha" not in refused("merge-adapter", "save", "--config", "base")


@pytest.mark.parametrize("name", ["OFT", "MISS", "PVERA", "HIRA"])
def test_an_untrained_adapter_is_called_that(name):
    write_llama("base")
    peft.get_peft_model(load_model("base"), configure(name, TARGETS)).save_pretrained("adapter")
    assert "saved before training" in refused(*MERGE)


def test_what_an_adapter_replaces_is_not_called_unused_in_gguf():
    write_family("base", "llama")
    train("LN_TUNING", model=load_model("base"))
    assert "does not use" not in succeeds(*MERGE, "-o", "out.gguf").err


def test_a_type_that_depends_on_a_solver_is_refused():
    write_llama("base")
    adapted(load_model("base"), peft.PsoftConfig(r=4, target_modules=TARGETS)).save_pretrained("adapter")
    assert "signs" in refused(*MERGE)


@pytest.mark.parametrize("name", ["SHIRA", "SUPERTUNING", "PACA", "VBLORA top weights", "UNILORA saved", "FROD"])
@pytest.mark.parametrize("shift", [-1000, 1000])
def test_indices_out_of_range_are_refused(name, shift):
    train(name)
    tensors = {k: t.long() + shift if "indices" in k else t for k, t in read_tensors("adapter").items()}
    write_tensors("adapter", tensors, WEIGHTS)
    assert "indices outside" in refused(*MERGE)


@pytest.mark.parametrize("name", ["HIRA", "TINYLORA"])
def test_an_update_that_skips_the_scale_of_an_embedding_is_refused(name):
    train(name, ["embed_tokens"], saved("gemma2"))
    assert "scales its own output" in refused(*MERGE)


def test_the_order_of_layers_is_not_guessed():
    train("TINYLORA")
    edit_json("base/config.json", model_type="home-made", architectures=["HomeMade"])
    assert "order of its layers" in refused(*MERGE)


@pytest.mark.parametrize("name", ["TINYLORA", "UNILORA"])
def test_the_order_of_layers_is_not_that_of_their_names(name):
    """OPT registers k before q, and layer 10 sorts before layer 2 as text."""
    model = train(name, ["q_proj", "k_proj", "fc1"], saved("opt", num_hidden_layers=11))
    succeeds(*MERGE, "-o", "out")
    assert relative_error(outputs(load_model("out")), outputs(model), outputs(load_model("base"))) < TOLERANCE


def test_oft_before_peft_0_18_has_the_series_of_that_time(monkeypatch):
    def sum_series(module, triangles, size, _, terms):
        skew = module._pytorch_skew_symmetric(triangles, size)
        return torch.eye(size) + 2 * sum(torch.matrix_power(skew, power) for power in range(1, terms))

    model = train("OFT", oft_block_size=8)
    edit_json(CONFIG, peft_version=None)
    assert "before 0.18" in succeeds(*MERGE, "-o", "out").err
    result, before = outputs(load_model("out")), outputs(load_model("base"))
    assert relative_error(result, outputs(model), before) > TOLERANCE
    monkeypatch.setattr(OFTRotationModule, "_cayley_batch", sum_series)
    assert relative_error(result, outputs(model), before) < TOLERANCE


@pytest.mark.parametrize("name", TUNERS)
def test_no_option_that_peft_sets_by_default_is_unknown(name):
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[name](**({"total_step": 9} if name == "ADALORA" else {}))
    config.save_pretrained("adapter")
    write_tensors("adapter", {"x": torch.ones(1)}, WEIGHTS)
    assert not list_unknown_options(to_checkpoint("adapter", adapter=True))


def test_draws_are_those_of_torch():
    generator = random.Random(0)
    for _ in range(30):
        seed, size = generator.getrandbits(generator.choice([8, 40])), generator.randint(16, 3000)
        theirs, ours, count = torch.Generator().manual_seed(seed), TorchGenerator(seed), generator.randint(1, size)
        np.testing.assert_array_equal(ours.draw_uniform((size,)), torch.rand(size, generator=theirs))
        np.testing.assert_allclose(ours.draw_normal(size), torch.randn(size, generator=theirs), atol=1e-5)
        np.testing.assert_array_equal(
            ours.draw_permutation(size, count), torch.randperm(size, generator=theirs)[:count]
        )


@pytest.mark.parametrize("name", ["PVERA unsaved", "TINYLORA unsaved", "UNILORA"])
def test_what_is_drawn_again_is_rounded_to_the_dtype_of_the_base(name):
    write_llama("full")
    ws.open("full").save("base", dtype="bfloat16", sync=False)
    model = train(name, model=load_model("base", dtype=torch.bfloat16)).float()
    succeeds(*MERGE, "-o", "out", "--dtype", "float32")
    assert relative_error(outputs(load_model("out")), outputs(model), outputs(load_model("base").float())) < 2e-4


def test_wavelets_and_activations_are_those_of_peft():
    assert all(low == list(Wavelet(name).rec_lo) for name, low in load_wavelets().items())
    values = torch.linspace(-9, 9, 99, dtype=torch.float64)
    for name, function in ACTIVATIONS.items():
        np.testing.assert_allclose(function(values.numpy()), ACT2FN[name](values), atol=1e-12, err_msg=name)


def test_a_streamed_product_in_slabs_of_any_size(monkeypatch):
    generator = np.random.default_rng(0)
    for _ in range(30):
        monkeypatch.setattr(products, "TILE", int(generator.integers(1, 60)))
        rows, depth, columns = generator.integers(2, 20, 3)
        left, right = generator.normal(size=(rows, depth)), generator.normal(size=(depth, columns))
        product, box = products.multiply_streamed(constant(left), constant(right)), (slice(1, None), slice(1, None))
        np.testing.assert_allclose(product.read(box), (left @ right)[box], atol=1e-12)
