"""Configs for PEFT's types beyond LoRA and its close relatives. Each name starts with the `peft_type`."""

from types import SimpleNamespace

import peft
import torch

OFT = {"oft_block_size": 4}
VBLORA = {"r": 3, "vector_length": 8, "num_vectors": 9, "topk": 3, "init_vector_bank_bound": 0.3}
WAVES = {"n_frequency": 150, "random_loc_seed": 2**32 + 5}
CASES = {
    "OFT": OFT,
    "OFT exact": {"r": 2, "oft_block_size": 0, "use_cayley_neumann": False, "bias": "all"},
    "OFT shared and constrained": OFT | {"block_share": True, "coft": True, "eps": 0.2, "num_cayley_neumann_terms": 3},
    "OFT constrained": OFT | {"coft": True, "eps": 0.9, "num_cayley_neumann_terms": 2},
    "BOFT": {"bias": "boft_only"},
    "BOFT butterflies": {"boft_block_size": 2, "boft_n_butterfly_factor": 3},
    "BOFT wide butterflies": {"boft_block_size": 4, "boft_n_butterfly_factor": 2},
    "HRA": {"r": 4},
    "HRA orthogonal": {"r": 3, "apply_GS": True, "init_weights": False},
    **{f"ROAD {n}": {"variant": f"road_{n}", "group_size": 8} for n in (1, 2, 4)},
    "HIRA": {"r": 3, "rank_pattern": {"q_proj": 5}},
    "GLORA": {"r": 3},
    "GLORA vectors": {"config_A_B": "vector", "config_C": "vector", "config_D_E": "vector"},
    "GLORA constants": {"config_A_B": "constant", "config_C": "none", "config_D_E": "none"},
    "GLORA biases": {"config_A_B": "none"},
    "BEFT": {"target_modules": ["q_proj", "v_proj"]},
    "DELORA": {"r": 3, "rank_pattern": {"q_proj": 5}, "lambda_pattern": {"v_proj": 2}},
    "DEFT": {"r": 3, "alpha": 7},
    "DEFT qr": {"r": 3, "decomposition_method": "qr"},
    "DEFT para": {"r": 3, "para": True},
    "GRALORA": {"r": 8, "gralora_k": 4, "alpha": 7},
    "GRALORA hybrid": {"r": 4, "hybrid_r": 3, "alpha": 5},
    "PEANUT": {"r": 3},
    "PEANUT deep": {"r": 3, "depth": 2, "act_fn": "gelu", "scaling": 3.0},
    "MISS": {"r": 5},
    "MISS mini": {"r": 4, "mini_r": 2, "init_weights": "mini"},
    "MISS bat": {"r": 4, "init_weights": "bat"},
    "C3A": {"block_size": 8, "block_size_pattern": {"q_proj": 4}},
    "SHIRA": {"r": 2},
    "SUPERTUNING": {"sparsity": 0.9},
    "SUPERTUNING with LoRA": {"sparsity": 0.9, "r": 3, "select_top": False},
    "PACA": {"r": 3, "paca_alpha": 7, "paca_indices_pattern": {"q_proj": [9, 1]}},
    "FOURIERFT": WAVES | {"n_frequency_pattern": {"q_proj": 1024}},
    "WAVEFT": WAVES | {"scaling": 2.0, "proportional_parameters": True},
    **{f"WAVEFT {name}": WAVES | {"scaling": 2.0, "wavelet_family": name} for name in ("db3", "sym4", "coif2")},
    "WAVEFT without the transform": WAVES | {"scaling": 2.0, "use_idwt": False},
    "OSF": {"rank_pattern": {"q_proj": 1, "up_proj": 0.8}},
    "FROD": {"sparse_rate": 0.1, "progressbar": False},
    "PVERA": {"r": 5},
    "PVERA unsaved": {"r": 5, "save_projection": False, "projection_prng_key": 9},
    "RANDLORA": {"r": 5, "randlora_alpha": 0.2},
    "RANDLORA sparse": {"r": 8, "randlora_alpha": 0.2, "very_sparse": True},
    "VBLORA": VBLORA,
    "VBLORA top weights": VBLORA | {"save_only_topk_weights": True},
    "TINYLORA": {"u": 5},
    "TINYLORA runs": {"u": 5, "weight_tying": 0.6},
    "TINYLORA unsaved": {"u": 9, "weight_tying": 1.0, "save_projection": False},
    "UNILORA": {"r": 3, "theta_d_length": 301, "init_weights": False},
    "UNILORA some layers": {"init_weights": False, "layers_to_transform": [1]},
    "UNILORA saved": {"r": 3, "theta_d_length": 301, "init_weights": False, "save_indices": True},
    "LN_TUNING": {"target_modules": ["input_layernorm", "norm", "q_proj"]},
    "TRAINABLE_TOKENS": {"target_modules": None, "token_indices": [5, 3]},
}


def configure(name, targets, **changes):
    return peft.PEFT_TYPE_TO_CONFIG_MAPPING[name.split()[0]](**{"target_modules": targets} | CASES[name] | changes)


def run_butterflies_on_cpu(monkeypatch):
    """Without its CUDA kernel, which only lays blocks along a diagonal, PEFT would keep one butterfly factor."""
    kernel = SimpleNamespace(forward=lambda factors: [torch.stack([torch.block_diag(*blocks) for blocks in factors])])
    monkeypatch.setattr("peft.tuners.boft.layer.get_fbd_cuda", lambda: kernel)
