"""Deciding, from headers alone, which files to write."""

import json
import math
from collections import Counter
from dataclasses import dataclass, replace

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.engine.options import DEFAULT_SHARD_SIZE, SaveOptions, parse_size
from weightsmith.errors import WeightsmithError
from weightsmith.formats import huggingface
from weightsmith.formats.cards.reading import Credits, credit_inputs
from weightsmith.formats.cards.writing import describe_for_gguf, warn_of_licences
from weightsmith.formats.file_roles import is_extra_weights
from weightsmith.formats.gguf import is_gguf
from weightsmith.formats.ledger import trace_ledger
from weightsmith.formats.output import OutputFile
from weightsmith.formats.record import RECORD_KEY, build_record
from weightsmith.formats.registry import import_format
from weightsmith.history import LedgerEntry, Note, list_origins
from weightsmith.kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from weightsmith.naming.buffers import cast_weights, is_stale_buffer
from weightsmith.naming.completeness import check_result
from weightsmith.naming.loading import KEPT_IN_FLOAT32, find_kept_in_float32
from weightsmith.sidefiles import CONFIG, SideFiles
from weightsmith.storage.locate import GGUF_SUFFIX, locate
from weightsmith.storage.source import Source
from weightsmith.tensors.evaluator import SERIAL, Evaluator

SINGLE_FILE_SUFFIX = ".safetensors"
_OTHER_FILE_SUFFIXES = (".onnx", ".bin", ".pt", ".pth", ".pdparams")


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint
    files: list[OutputFile]
    is_single_file: bool  # or split GGUF files, which lie beside the first
    options: SaveOptions
    ledger: tuple[LedgerEntry, ...]
    unencoded: Checkpoint  # before it was quantised or given GGUF's names
    dtypes: Counter[str]  # elements
    credits: Credits

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def sources(self) -> list[Source]:
        """Every file of every input."""
        inputs = list_origins(self.checkpoint.history)
        return [source for origin in inputs for source in (*origin.weights, *origin.side_files)]

    def with_findings(self, evaluator: Evaluator = SERIAL) -> "Plan":
        """Add the notes that are known only after computing."""
        found = (note for finding in self.checkpoint.history.checks.findings for note in finding.evaluate(evaluator))
        return replace(self, checkpoint=replace(self.checkpoint, notes=(*self.checkpoint.notes, *found)))


def make_plan(checkpoint: Checkpoint, output_name: str, options: SaveOptions) -> Plan:
    credits = credit_inputs(checkpoint.history)
    checkpoint = warn_of_licences(checkpoint, credits)
    if options.dtype is not None:
        checkpoint = _cast(checkpoint, options.dtype)
    if options.dtype is not None or not (checkpoint.verbatim or str(options.quantize).lower() == "keep"):
        checkpoint = _with_dtype_in_config(checkpoint)
    if is_gguf(output_name):
        return _plan_gguf(checkpoint, output_name, options, credits)
    is_single_file = output_name.endswith(SINGLE_FILE_SUFFIX)
    checkpoint = _note_single_file(checkpoint) if is_single_file else _note_folder(checkpoint, output_name)
    # An exact delta restores its target whatever that was, one file has no config, and a trainer has its own code.
    is_exempt = checkpoint.verbatim or is_single_file or checkpoint.format == "deepspeed"
    unencoded, checkpoint = checkpoint, _quantize(checkpoint, options, is_single_file)
    ledger, notes = trace_ledger(replace(checkpoint, files=SideFiles()) if is_single_file else checkpoint)
    checkpoint = replace(checkpoint, notes=(*checkpoint.notes, *notes, *_check(unencoded, may_refuse=not is_exempt)))
    if is_single_file:
        files = [huggingface.lay_out_alone(checkpoint, output_name, ledger)]
    else:
        shard_size = options.max_shard_size or parse_size(DEFAULT_SHARD_SIZE)
        files = import_format(checkpoint.format).lay_out(checkpoint, shard_size)
    dtypes = Counter({dtype.name: count for dtype, count in count_elements(checkpoint).items()})
    return Plan(checkpoint, files, is_single_file, options, ledger, unencoded, dtypes, credits)


def _check(checkpoint: Checkpoint, may_refuse: bool) -> tuple[Note, ...]:
    return check_result(replace(checkpoint, notes=()), may_refuse).notes if _is_for_transformers(checkpoint) else ()


def _plan_gguf(unencoded: Checkpoint, output_name: str, options: SaveOptions, credits: Credits) -> Plan:
    from weightsmith.formats.gguf.container import lay_out_gguf
    from weightsmith.formats.gguf.writing import parse_mix, prepare_gguf

    mix, importance = None if options.quantize is None else parse_mix(options.quantize), None
    if options.dtype is not None and not mix:  # or else the blocks of a quantised input would be kept
        mix = {BFLOAT16: "BF16", FLOAT16: "F16"}.get(options.dtype, "F32")
    if options.imatrix is not None:
        folder, entry = locate(options.imatrix)
        if not entry:
            raise WeightsmithError(f"{options.imatrix} is a folder. Give `imatrix` the file that llama-imatrix wrote.")
        importance = folder.file(entry)
    _check(unencoded, may_refuse=True)  # for shapes; GGUF has its own check for what is missing
    checkpoint, metadata, tensors = prepare_gguf(unencoded, output_name[: -len(GGUF_SUFFIX)], mix, importance)
    written = unencoded.tensors.keys() - {name for note in checkpoint.notes for name in note.names}
    ledger, notes = trace_ledger(checkpoint, written)
    checkpoint = replace(checkpoint, notes=(*checkpoint.notes, *notes))
    record = describe_for_gguf(unencoded, credits) | {RECORD_KEY: json.dumps(build_record(checkpoint, ledger))}
    files, dtypes = lay_out_gguf(output_name, metadata | record, tensors, options.max_shard_size), Counter[str]()
    for tensor in tensors.values():
        dtypes[tensor.type.name if tensor.type.is_quantised else tensor.type.dtype.name] += math.prod(tensor.shape)
    return Plan(checkpoint, files, True, options, ledger, unencoded, dtypes, credits)


def _quantize(checkpoint: Checkpoint, options: SaveOptions, is_single_file: bool) -> Checkpoint:
    """Apply `quantize` to a result that is stored as safetensors."""
    if options.quantize is None:
        return checkpoint
    from weightsmith.formats.quantised import fp8, keeping

    if (scheme := options.quantize.lower()) not in ("fp8", "fp8-block", "keep") or options.imatrix:
        raise WeightsmithError(
            "A folder takes fp8, fp8-block or keep for `quantize`, and no `imatrix`. For GGUF's types, such as "
            f"Q4_K_M, give an output that ends in {GGUF_SUFFIX}."
        )
    if is_single_file or checkpoint.format != "huggingface" or CONFIG not in checkpoint.expect(Kind.WEIGHTS).files:
        raise WeightsmithError(f"`quantize={scheme!r}` needs a folder for transformers as the output, with a {CONFIG}.")
    if checkpoint.files.setting("quantization_config"):
        raise WeightsmithError("This result is restored byte for byte, and is quantised already. Leave `quantize` out.")
    return keeping.keep_scheme(checkpoint) if scheme == "keep" else fp8.to_fp8(checkpoint, scheme == "fp8-block")


def _note_folder(checkpoint: Checkpoint, output_name: str) -> Checkpoint:
    if checkpoint.kind is Kind.WEIGHTS and CONFIG not in checkpoint.files:
        checkpoint = checkpoint.with_warning(
            f"the inputs gave no {CONFIG}, which transformers needs; supply one with --config MODEL, "
            "or name a model's folder if you named a single file"
        )
    if output_name.lower().endswith(_OTHER_FILE_SUFFIXES):
        text = f"the output is a folder, whatever its name suggests; only {SINGLE_FILE_SUFFIX} and .gguf give one file"
        checkpoint = checkpoint.with_warning(text)
    return checkpoint


def _note_single_file(checkpoint: Checkpoint) -> Checkpoint:
    """Say what one file leaves out, or refuse a result that needs a folder."""
    if checkpoint.format != "huggingface":
        raise WeightsmithError(f"This result is a {checkpoint.format} folder, so the output cannot be one file.")
    if checkpoint.kind is Kind.ADAPTER:
        raise WeightsmithError("An adapter is of no use without its config, so the output cannot be one file.")
    checkpoint = checkpoint.with_note("not written, since the output is one file", checkpoint.files)
    text = "weights that are left out, since they need a folder as the output"
    return checkpoint.with_warning(text, filter(is_extra_weights, checkpoint.files))


def _is_for_transformers(checkpoint: Checkpoint) -> bool:
    """Tell whether it is a model under transformers' names, which a DeepSpeed result keeps until it is laid out."""
    return checkpoint.kind is Kind.WEIGHTS and checkpoint.format in ("huggingface", "deepspeed")


def _cast(checkpoint: Checkpoint, dtype: DType) -> Checkpoint:
    tensors = cast_weights(checkpoint.tensors, dtype)
    changed = [name for name, tensor in checkpoint.tensors.items() if tensor.dtype != tensors[name].dtype]
    kept = find_kept_in_float32(changed, checkpoint.files.config, dtype) if _is_for_transformers(checkpoint) else []
    tensors |= cast_weights({name: checkpoint.tensors[name] for name in kept}, FLOAT32)
    return replace(checkpoint, tensors=tensors).with_note(KEPT_IN_FLOAT32, kept)


def count_elements(checkpoint: Checkpoint) -> Counter[DType]:
    counts: Counter[DType] = Counter()
    for name, tensor in checkpoint.tensors.items():
        if not is_stale_buffer(name, tensor):
            counts[tensor.dtype] += tensor.size
    return counts


def _with_dtype_in_config(checkpoint: Checkpoint) -> Checkpoint:
    """transformers loads in the config's dtype, so a stale one would round the weights again."""
    commonest = (dtype for dtype, _ in count_elements(checkpoint).most_common())
    if (dtype := next((d for d in commonest if d in (BFLOAT16, FLOAT16, FLOAT32)), None)) is None:
        return checkpoint
    config = checkpoint.files.config
    if (stated := config.get("dtype") or config.get("torch_dtype")) in (None, dtype.name):
        return checkpoint
    files = checkpoint.files.with_values(
        CONFIG, lambda key, value: dtype.name if key in ("dtype", "torch_dtype") and isinstance(value, str) else value
    )
    result = replace(checkpoint, files=files)
    return result.with_note(f"{CONFIG} now states {dtype.name}, as the weights are, instead of {stated}")
