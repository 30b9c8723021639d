"""A transformers model whose weights are computed in place from lazy checkpoints, one after another."""

import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from weightsmith.checkpoint import Checkpoint
from weightsmith.engine.digest import digest
from weightsmith.engine.in_memory import copy_tensors, list_parameters, match_parameters
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.reports.verify.loading import NO_CODE, NO_KERNELS, explain_errors, find_class
from weightsmith.sidefiles import CONFIG, GENERATION_CONFIG, SideFiles
from weightsmith.tensors.evaluator import open_evaluator
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import round_to


@dataclass
class LoadedModel:
    """`template` is the chat template for a checkpoint that has none."""

    dtype: str
    device: str = "cpu"
    threads: int | None = None
    memory: int | None = None
    template: str | None = None
    label: str = field(default="", init=False)
    module: Any = field(default=None, init=False)
    tokenizer: Any = field(default=None, init=False)
    warning: str | None = field(default=None, init=False)  # about the checkpoint that is loaded
    _config: str = field(default="", init=False)  # digests of what the module, the tokenizer and each weight now are
    _files: str = field(default="", init=False)
    _weights: dict[str, str] = field(default_factory=dict, init=False)

    @property
    def positions(self) -> int | None:
        positions = getattr(self.module.config.get_text_config(), "max_position_embeddings", None)
        return positions if isinstance(positions, int) and positions > 1 else None

    def load(self, checkpoint: Checkpoint) -> int:
        """Become this checkpoint, with the values that it would be saved with. Return how many tensors that took."""
        self.label = checkpoint.label
        self._follow_side_files(checkpoint.files)
        tensors = self._match(checkpoint)
        digests = {name: digest(tensor) for name, tensor in tensors.items()}
        changed = {
            name: round_to(t, t.dtype) for name, t in tensors.items() if self._weights.get(name) != digests[name]
        }
        self._weights = {name: known for name, known in digests.items() if name not in changed}  # in case this fails
        with open_evaluator(self.threads, self.device, self.memory) as evaluator:
            cached = replace(evaluator, direct_from=math.inf)  # the next candidate reads the same inputs
            copy_tensors(changed, self.module.state_dict(), cached)
        self._weights = digests
        return len(changed)

    def _match(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """Like transformers, leave out with a warning what the module has no place for, such as a value head."""
        self.warning = None
        with suppress(WeightsmithError):
            return match_parameters(checkpoint, self.module)
        names = self.module.state_dict().keys()
        try:
            tensors = match_parameters(checkpoint, self.module, names)
        except WeightsmithError as error:
            problems = str(error).split("\n", 1)[-1]  # the first line advises those who built a module themselves
            raise WeightsmithError(
                f"{self.label} does not fit its {CONFIG}. Is it the right one?\n{problems}"
            ) from None
        used = {tensor.key for tensor in tensors.values()}
        unused = [name for name, t in list_parameters(checkpoint).items() if name not in names and t.key not in used]
        self.warning = f"{self.label} is scored without {abridge(unused)}, for which its {CONFIG} has no place"
        return tensors

    def _follow_side_files(self, files: SideFiles) -> None:
        names = {CONFIG, GENERATION_CONFIG, *files.tokenizer, *files.templates}
        files = files.without(files.keys() - names)
        if (wanted := digest(files)) == self._files:
            return
        self._files = ""
        with _write_temporarily(files) as folder, explain_errors(f"transformers cannot load {self.label}"):
            if (config := digest(files.config)) != self._config:
                if self.module:
                    self.module.to("meta")  # frees the weights now, though the module holds cycles
                self.module, self._config, self._weights = None, "", {}
                self.module = self._build(transformers.AutoConfig.from_pretrained(folder, **NO_CODE))
                self._config = config
            self.module.generation_config = (
                transformers.GenerationConfig.from_pretrained(folder)
                if GENERATION_CONFIG in files
                else transformers.GenerationConfig.from_model_config(self.module.config)
            )
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **NO_CODE)
        self.tokenizer.chat_template = self.tokenizer.chat_template or self.template
        self._files = wanted

    def _build(self, config: Any) -> Any:
        named = find_class(config)
        if config.is_encoder_decoder or (named and not named.can_generate()):
            kind = named.__name__ if named else config.model_type
            raise WeightsmithError(f"{self.label} is a {kind}. Only decoder-only language models can be scored.")
        dtype, device = getattr(torch, self.dtype), "cpu" if self.device == "torch" else self.device
        options = {"dtype": dtype, **NO_KERNELS}
        with no_init_weights(), torch.device(device):
            if named:
                module = named._from_config(config, **options)
            else:
                module = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False, **options)
        module.tie_weights()
        for pattern, kept in module._get_dtype_plan(dtype).items():  # which from_pretrained would apply
            for name, tensor in module.state_dict(keep_vars=True).items():
                if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                    tensor.data = tensor.data.to(kept)
        return module.eval()


@contextmanager
def _write_temporarily(files: SideFiles) -> Iterator[str]:
    """transformers reads configs and tokenizers only from folders."""
    with tempfile.TemporaryDirectory(prefix="weightsmith-") as folder:
        for name, file in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(file.contents())
        yield folder
