"""weightsmith.json: how a folder was made. docs/formats.md specifies it."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import xxhash

from weightsmith.checkpoint import Checkpoint, DeltaInfo, Kind, PipelineInfo
from weightsmith.errors import WeightsmithError
from weightsmith.formats.ancestors import fold_history, get_ancestors
from weightsmith.history import LedgerEntry, Origin, Step, walk_history
from weightsmith.storage.source import Source
from weightsmith.tensors.evaluator import SERIAL, Evaluator
from weightsmith.tensors.graph import Statistic
from weightsmith.version import __version__

RECORD = "weightsmith.json"
RECORD_KEY = "weightsmith"  # where a single safetensors file keeps its record
FORMAT_VERSION = 1
SAMPLES, SAMPLE_SIZE = 16, 4096


def build_record(
    checkpoint: Checkpoint, ledger: Sequence[LedgerEntry], evaluator: Evaluator = SERIAL
) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "weightsmith_version": __version__,
        "kind": checkpoint.kind.value,
        "metadata": _build_metadata(checkpoint, evaluator),
        **describe_history(checkpoint.history, evaluator),
        "notes": [{"text": note.text, "names": note.names, "warning": note.warning} for note in checkpoint.notes],
        "ledger": [vars(entry) for entry in ledger],
    }


def _build_metadata(checkpoint: Checkpoint, evaluator: Evaluator) -> dict[str, Any]:
    infos = checkpoint.delta or DeltaInfo(), checkpoint.pipeline or PipelineInfo()
    delta, pipeline = ({key: value for key, value in vars(info).items() if value is not None} for info in infos)
    if isinstance(delta.get("hashes"), Statistic):
        delta["hashes"] = delta["hashes"].evaluate(evaluator)
    return delta | ({"pipeline": pipeline} if pipeline else {})


def read_metadata(record: Mapping[str, Any]) -> tuple[DeltaInfo | None, PipelineInfo | None]:
    metadata = record.get("metadata", {})
    delta = {field.name: metadata[field.name] for field in fields(DeltaInfo) if field.name in metadata}
    pipeline = metadata.get("pipeline")
    layout = PipelineInfo(*map(pipeline.get, ("layout", "pp", "tp"))) if isinstance(pipeline, dict) else None
    return DeltaInfo(**delta) if delta else None, layout


def describe_history(history: Step | Origin, evaluator: Evaluator = SERIAL) -> dict[str, Any]:
    """Return the record's keys for a history, which includes those in its inputs' records."""
    entries: dict[Step | Origin, dict[str, Any]] = {}
    ancestors: dict[str, Any] = {}
    for step in walk_history(history):
        if isinstance(step, Step):
            inputs = {role: entries[source] for role, source in step.inputs.items()}
            entries[step] = {"operation": step.operation, "parameters": dict(step.parameters), "inputs": inputs}
        else:
            identity = {"commit": step.commit} if step.commit else {"fingerprint": fingerprint(step, evaluator)}
            earlier = {"history": step.record["history"]} if "history" in step.record else {}
            entries[step] = {"name": step.name, **identity, **earlier}
            ancestors |= get_ancestors(step.record)
    return fold_history(entries[history], ancestors)


def fingerprint(origin: Origin, evaluator: Evaluator) -> str:
    """Hash an input's sizes and a few samples, which tells inputs apart but does not prove two equal."""
    digest = xxhash.xxh3_128()
    for source in origin.weights or origin.side_files:
        digest.update(source.size.to_bytes(8, "little"))
        for sample in evaluator.map(partial(_read_sample, source), range(SAMPLES)):  # a remote file's, side by side
            digest.update(sample)
    return digest.hexdigest()


def _read_sample(source: Source, index: int, _: Evaluator) -> memoryview:
    size = min(SAMPLE_SIZE, source.size)
    return source.read((source.size - size) * index // (SAMPLES - 1), size).data


def check_record(record: Mapping[str, Any], label: str) -> Mapping[str, Any]:
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise WeightsmithError(f"{label} has format version {version}. Upgrade weightsmith to read it.")
    kinds = [kind.value for kind in Kind]
    if version != FORMAT_VERSION or record.get("kind") not in kinds or not isinstance(record.get("metadata"), dict):
        raise WeightsmithError(f"{label} is not a record that weightsmith wrote. Restore it, or remove it.")
    return record
