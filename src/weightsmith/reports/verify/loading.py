"""Handing folders to transformers and PEFT: local files only, and never the code that came with them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.history import list_origins
from weightsmith.operations.adapters.settings import with_rope_of
from weightsmith.reports.verify.inputs import count_adapter_rows
from weightsmith.sidefiles import CONFIG

NO_CODE = {"trust_remote_code": False, "local_files_only": True}
# A config may name a kernel on the Hub for either of these, and transformers would fetch and run it.
NO_KERNELS = {"attn_implementation": "eager", "experts_implementation": "eager"}


@contextmanager
def run_quietly() -> Iterator[None]:
    """Run quietly and repeatably, and put the caller's settings and random state back afterwards."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def explain_errors(action: str) -> Iterator[None]:
    """Turn any error of these libraries into a message, since the cause is usually in the model."""
    try:
        yield
    except (WeightsmithError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise WeightsmithError(
                f"{action}: it needs code that came with the model, which weightsmith never runs. "
                "`weightsmith inspect` and `weightsmith diff` work on any architecture."
            ) from None
        raise WeightsmithError(f"{action}: {type(error).__name__}: {str(error).strip()[:600]}") from error


def locate_folder(checkpoint: Checkpoint) -> str:
    return str(list_origins(checkpoint.history)[0].path)


def load_config(checkpoint: Checkpoint) -> Any:
    with explain_errors(f"transformers cannot load {checkpoint.label}"):
        return transformers.AutoConfig.from_pretrained(locate_folder(checkpoint), **NO_CODE)


def find_class(config: Any) -> Any:
    """Find the model class that a config names, or return None if transformers lacks it."""
    named = getattr(transformers, (config.architectures or [""])[0], None)
    return named if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel) else None


def load_model(checkpoint: Checkpoint, dtype: str, like: Any, adapter: Checkpoint | None) -> tuple[Any, dict[str, Any]]:
    """Load a model, with transformers' account of its keys.

    `like` is the config whose class and labels it gets, and `adapter` one whose RoPE settings it gets.
    """
    config = load_config(checkpoint)
    with explain_errors(f"transformers cannot load {checkpoint.label}"):
        if adapter and (trained := with_rope_of(checkpoint, adapter)) is not checkpoint:
            config = type(config).from_dict(trained.files.json(CONFIG))
        config.id2label, config.label2id = like.id2label, like.label2id
        named = find_class(like)
        loader = named if named and config.model_type == like.model_type else transformers.AutoModelForCausalLM
        model, keys = loader.from_pretrained(
            locate_folder(checkpoint),
            config=config,
            dtype=getattr(torch, dtype),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **NO_CODE,
            **NO_KERNELS,
        )
    return model.eval(), keys


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    if not checkpoint.files.tokenizer:
        return None
    with explain_errors(f"transformers cannot load the tokenizer of {checkpoint.label}"):
        return transformers.AutoTokenizer.from_pretrained(locate_folder(checkpoint), **NO_CODE)


def fit_rows(base: Any, adapter: Checkpoint) -> None:
    """Resize the base's embedding to the adapter's, as the training script did before PEFT saw it."""
    rows = count_adapter_rows(adapter)
    if rows and rows != base.get_input_embeddings().num_embeddings:
        base.resize_token_embeddings(rows, mean_resizing=False)


def with_adapter(base: Any, adapter: Checkpoint) -> Any:
    """Load PEFT's unmerged model, whose forward pass is what training saw."""
    import peft

    with explain_errors(f"PEFT cannot load {adapter.label}"), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")  # it would go on with part of the adapter
        config = peft.PeftConfig.from_pretrained(locate_folder(adapter))
        if getattr(config, "megatron_config", None):  # PEFT would import whichever module the config names
            config.megatron_config = None
        return peft.PeftModel.from_pretrained(base, locate_folder(adapter), config=config, torch_device="cpu").eval()
