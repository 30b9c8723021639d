"""Every type of PEFT adapter: its function, tensors and options, or the reason that it is refused."""

from collections.abc import Callable
from typing import NamedTuple

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.operations.adapters.peft.adapted_layer import PeftLayer
from weightsmith.operations.adapters.peft.config import MERGE_WITH_PEFT, PeftConfig
from weightsmith.operations.adapters.peft.tuners import (
    low_rank,
    lycoris,
    rotations,
    scaling,
    shared_factors,
    sparse,
    spectral,
    tiled,
)


class Tuner(NamedTuple):
    edit: Callable[[PeftLayer], None]
    parts: str  # as its keys name them
    options: str  # that it honours, or that cannot change the result
    alpha: str | None = None  # the option that its update is proportional to
    skips_embed_scale: bool = False  # it adds to an embedding's output after any scale, in every release


def _no_layers(layer: PeftLayer) -> None:
    raise AssertionError("this type saves only whole tensors or rows")


TUNERS = {
    "LORA": Tuner(
        low_rank.lora,
        "lora_A lora_B lora_embedding_A lora_embedding_B lora_magnitude_vector",
        "r lora_alpha use_rslora use_dora rank_pattern alpha_pattern lora_bias init_lora_weights target_parameters "
        "trainable_token_indices ensure_weight_tying lora_B_layout unsloth_fused_expert_lora",
        alpha="lora_alpha",
    ),
    "ADALORA": Tuner(
        low_rank.adalora,
        "lora_A lora_B lora_E ranknum",
        "r lora_alpha init_r target_r rank_pattern init_lora_weights tinit tfinal deltaT beta1 beta2 orth_reg_weight "
        "total_step",
    ),
    "VERA": Tuner(
        shared_factors.vera, "vera_lambda_b vera_lambda_d", "r projection_prng_key save_projection d_initial"
    ),
    "IA3": Tuner(scaling.ia3, "ia3_l", "feedforward_modules init_ia3_weights"),
    "LOHA": Tuner(
        lycoris.loha,
        "hada_w1_a hada_w1_b hada_w2_a hada_w2_b hada_t1 hada_t2",
        "r alpha rank_pattern alpha_pattern use_effective_conv2d",
        alpha="alpha",
    ),
    "LOKR": Tuner(
        lycoris.lokr,
        "lokr_w1 lokr_w1_a lokr_w1_b lokr_w2 lokr_w2_a lokr_w2_b lokr_t2",
        "r alpha rank_pattern alpha_pattern use_effective_conv2d decompose_both decompose_factor",
        alpha="alpha",
    ),
    "DELORA": Tuner(
        low_rank.delora, "delora_A delora_B delora_lambda delora_w_norm", "r delora_lambda rank_pattern lambda_pattern"
    ),
    "GRALORA": Tuner(
        low_rank.gralora,
        "gralora_A gralora_B gralora_A_general gralora_B_general",
        "r alpha hybrid_r gralora_k gralora_dropout",
        alpha="alpha",
    ),
    "DEFT": Tuner(low_rank.deft, "deft_P deft_R", "r alpha decomposition_method para init_scale deft_dropout"),
    "PEANUT": Tuner(
        low_rank.peanut,
        r"peanut_A peanut_B peanut_encoders.\d+ peanut_decoders.\d+",
        "r depth act_fn scaling",
        alpha="scaling",
    ),
    "PVERA": Tuner(
        shared_factors.pvera,
        "pvera_lambda_b pvera_lambda_d",
        "r projection_prng_key save_projection d_initial sample_at_inference generator_seed pvera_dropout",
    ),
    "RANDLORA": Tuner(
        shared_factors.randlora,
        "randlora_lambda randlora_gamma",
        "r randlora_alpha projection_prng_key save_projection sparse very_sparse randlora_dropout",
        alpha="randlora_alpha",
    ),
    "VBLORA": Tuner(
        shared_factors.vblora,
        "vblora_logits_[AB] vblora_logits_[AB]_topk_indices vblora_logits_[AB]_topk_weights",
        "r num_vectors vector_length topk save_only_topk_weights init_vector_bank_bound init_logits_std vblora_dropout",
    ),
    "TINYLORA": Tuner(
        shared_factors.tinylora,
        "tinylora_[ABP]",
        "r u weight_tying projection_seed save_projection init_v_bound tinylora_dropout",
        skips_embed_scale=True,
    ),
    "UNILORA": Tuner(
        shared_factors.unilora,
        "unilora_indices_[AB] unilora_scales_[AB]",
        "r proj_seed theta_d_length save_indices init_theta_d_bound unilora_dropout",
    ),
    "HIRA": Tuner(scaling.hira, "hira_[AB] hira_embedding_[AB]", "r rank_pattern hira_dropout", skips_embed_scale=True),
    "GLORA": Tuner(scaling.glora, "glora_[A-E].X[du]? glora_[A-E].zeros", "r config_A_B config_C config_D_E"),
    "BEFT": Tuner(scaling.beft, "beft_bias", ""),
    "OFT": Tuner(
        rotations.oft,
        "oft_R oft_embedding_R",
        "r oft_block_size block_share coft eps use_cayley_neumann num_cayley_neumann_terms",
    ),
    "BOFT": Tuner(
        rotations.boft, "boft_R boft_s", "boft_block_size boft_block_num boft_n_butterfly_factor boft_dropout"
    ),
    "HRA": Tuner(rotations.hra, "hra_u", "r apply_GS"),
    "ROAD": Tuner(rotations.road, "road_theta road_alpha", "variant group_size"),
    "MISS": Tuner(tiled.miss, "miss_block", "r mini_r miss_dropout"),
    "C3A": Tuner(tiled.c3a, "c3a_kernel", "block_size block_size_pattern"),
    "SHIRA": Tuner(sparse.shira, "shira_weight shira_indices", "r mask_type random_seed"),
    "SUPERTUNING": Tuner(
        sparse.supertuning,
        "supertuning_values supertuning_indices supertuning_lora_[AB]",
        "r lora_alpha sparsity select_top save_precomputed_indices",
    ),
    "PACA": Tuner(
        sparse.paca, "paca_delta paca_indices", "r paca_alpha random_seed paca_indices_pattern", alpha="paca_alpha"
    ),
    "FOURIERFT": Tuner(
        spectral.fourierft,
        "fourierft_spectrum",
        "n_frequency n_frequency_pattern scaling random_loc_seed",
        alpha="scaling",
    ),
    "WAVEFT": Tuner(
        spectral.waveft,
        "waveft_spectrum",
        "n_frequency n_frequency_pattern proportional_parameters scaling random_loc_seed wavelet_family use_idwt",
        alpha="scaling",
    ),
    "OSF": Tuner(spectral.osf, "osf_svd_params.[USV]_low", "effective_rank rank_pattern target_svd_config"),
    "FROD": Tuner(
        spectral.frod,
        "frod_lambda_l frod_lambda_s_values",
        "projection_prng_key save_projection sparse_rate regularization_alpha progressbar frod_dropout "
        "runtime_offload_base_weight",
    ),
    "LN_TUNING": Tuner(_no_layers, "", ""),
    "TRAINABLE_TOKENS": Tuner(_no_layers, "", "token_indices"),
}
_ON_ITS_MACHINE = "Load it with PEFT on the kind of machine that trained it, and use merge_and_unload()."
_NOT_WEIGHTS = (
    *("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "ADAPTION_PROMPT", "CPT", "CARTRIDGE"),
    *("LILY", "POLY", "XLORA", "SHADOW"),
)
REFUSED = dict.fromkeys(_NOT_WEIGHTS, "No weights equal it, so keep it unmerged.") | {
    "PSOFT": f"Its update depends on the signs that an SVD chose, which are not saved. {_ON_ITS_MACHINE}",
    "ADAMSS": f"Its update depends on how k-means clustered the rows, which is not saved. {_ON_ITS_MACHINE}",
}


def choose_tuner(config: PeftConfig) -> Tuner:
    name = config.get("peft_type", str, "")
    if name not in TUNERS:
        reason = REFUSED.get(name, f"weightsmith does not know that type. {MERGE_WITH_PEFT}")
        raise WeightsmithError(f'{config.label} has "peft_type": "{name}". {reason}')
    if name == "OFT" and "use_cayley_neumann" not in config.values:
        raise WeightsmithError(
            f"{config.label} is for the OFT of PEFT before 0.16, which rotated otherwise. Load it with the PEFT that "
            "trained it, and use merge_and_unload()."
        )
    config.check(TUNERS[name].options.split())
    return TUNERS[name]


def list_unknown_options(adapter: Checkpoint) -> list[str]:
    config = PeftConfig(adapter)
    return config.list_unknown(choose_tuner(config).options.split())
