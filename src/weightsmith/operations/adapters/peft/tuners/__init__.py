"""PEFT's tuners. Each takes its parts from a layer and edits the weight and the bias."""

from weightsmith.operations.adapters.peft.tuners.low_rank import compute_lora_scale
from weightsmith.operations.adapters.peft.tuners.table import REFUSED, TUNERS, choose_tuner, list_unknown_options

__all__ = ["REFUSED", "TUNERS", "choose_tuner", "compute_lora_scale", "list_unknown_options"]
