"""Sorting an adapter's tensors by what their names say."""

import re
from collections import defaultdict
from collections.abc import Collection

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge, pluralise
from weightsmith.naming.peft import FROZEN, OWN_COPY, ROOTS
from weightsmith.tensors.tensor import Tensor

TOKEN_ROWS = "trainable_tokens_delta"

# While the first of these that a layer has is zero, so is the layer's update.
_START_AT_ZERO = (
    *("lora_E", "lora_B", "lora_embedding_A", "vera_lambda_b", "pvera_lambda_b", "randlora_lambda", "delora_B"),
    *("peanut_B", "hira_B", "hira_embedding_A", "beft_bias", "oft_R", "oft_embedding_R", "miss_block", "c3a_kernel"),
    *("shira_weight", "paca_delta", "fourierft_spectrum", "waveft_spectrum"),
)
_SHARED = re.compile(
    r"base_model\.(?:.*\.)?(?P<name>(?:p?vera|randlora)_[AB]|vblora_vector_bank|unilora_theta_d"
    r"|tinylora_v\.\d+|frod_(?:V|s_indices|s_size)\.\w+)(\.\w+)?"
)
_DEFAULT_NAME = re.compile(r"(?<=\.tinylora_v)\.default(?=\.)")


class Keys:
    """Names are those of the model in memory, without what PEFT's wrappers put in them.

    Each of `parts` is a name, or `name.member` for a part that is a module itself. A member is a regular expression.
    """

    def __init__(self, adapter: Checkpoint, parts: Collection[str], modules_to_save: Collection[str]) -> None:
        self.label = adapter.label
        # By module, and by depth: each targeted parameter of one module adds a wrapper.
        self.layers: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
        self.shared: dict[str, Tensor] = {}  # by all layers
        self.token_rows: dict[str, Tensor] = {}  # by module
        self.overwritten: dict[str, Tensor] = {}  # loaded into the base's parameter, and so into its ties
        self.copies: dict[str, Tensor] = {}  # of modules_to_save, which leave the ties behind
        self.unused: list[str] = []
        _check_gathered(adapter)
        part = "|".join([*(part.partition(".")[0] for part in parts), TOKEN_ROWS])
        member = "|".join(["bias", *(part.partition(".")[2] for part in parts if "." in part)])
        self._part = re.compile(rf"(?P<module>.+?)\.(?P<part>{part})(\.[^.]+?)??(?P<member>\.(?:{member}))?(\.weight)?")
        self._saved = tuple(modules_to_save)
        for key, tensor in adapter.tensors.items():
            self._sort(key, tensor)

    def _sort(self, key: str, tensor: Tensor) -> None:
        name, is_copy = OWN_COPY.subn("", ROOTS.sub("", key))
        plain, is_wrapped = FROZEN.subn("", name)
        if shared := _SHARED.fullmatch(_DEFAULT_NAME.sub("", key)):
            self._put(self.shared, shared["name"], key, tensor)
        elif not (match := self._part.fullmatch(name)):
            modules = (plain[: dot.start()] for dot in re.finditer(r"\.", plain))
            is_saved = ".original_module." not in name and any(module.endswith(self._saved) for module in modules)
            # PEFT can save one parameter under several of these spellings.
            (self.copies if is_copy or is_saved else self.overwritten).setdefault(plain, tensor)
        elif ".original_module." in name:  # the copy runs in its place
            self.unused.append(key)
        elif match["part"] == TOKEN_ROWS:
            self._put(self.token_rows, FROZEN.sub("", match["module"]), key, tensor)
        else:
            layer = self.layers[FROZEN.sub("", match["module"])][is_wrapped]
            self._put(layer, match["part"] + (match["member"] or ""), key, tensor)

    @property
    def is_untrained(self) -> bool:
        """Whether the factors that start at zero are all still zero. Reads up to the first that is not."""
        layers = (parts for wrappers in self.layers.values() for parts in wrappers.values())
        starts = [next((parts[name] for name in _START_AT_ZERO if name in parts), None) for parts in layers]
        return bool(starts) and not any(tensor is None or tensor.read().any() for tensor in starts)

    def _put(self, place: dict[str, Tensor], name: str, key: str, tensor: Tensor) -> None:
        if place.setdefault(name, tensor) != tensor:
            raise WeightsmithError(
                f"{self.label} holds several adapters, such as the one with {key}. "
                "Save each with PEFT's save_pretrained, which gives it a folder of its own."
            )


def _check_gathered(adapter: Checkpoint) -> None:
    if empty := [key for key, tensor in adapter.tensors.items() if tensor.shape == (0,)]:
        raise WeightsmithError(
            f"{adapter.label} has {pluralise(len(empty), 'tensor')} of shape [0]: {abridge(empty)}. DeepSpeed ZeRO-3 "
            "leaves those when parameters are saved without being gathered. Save again with "
            "stage3_gather_16bit_weights_on_model_save, or recover them from the ZeRO checkpoint with "
            "`weightsmith convert`."
        )
