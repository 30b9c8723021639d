"""weightsmith.json: how a folder was made. docs/formats.md specifies it."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import xxhash

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.history import Origin, Step
from weightsmith.storage.source import Source
from weightsmith.tensors.evaluator import SERIAL, Evaluator
from weightsmith.tensors.graph import Statistic
from weightsmith.version import __version__

RECORD = "weightsmith.json"
RECORD_KEY = "weightsmith"  # where a single safetensors file keeps its record
FORMAT_VERSION = 1
SAMPLES, SAMPLE_SIZE = 16, 4096


def build_record(checkpoint: Checkpoint, evaluator: Evaluator = SERIAL) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "weightsmith_version": __version__,
        "kind": checkpoint.kind.value,
        "metadata": evaluate_metadata(checkpoint, evaluator),
        "history": describe(checkpoint.history, evaluator),
        "notes": [asdict(note) for note in checkpoint.notes],
    }


def evaluate_metadata(checkpoint: Checkpoint, evaluator: Evaluator = SERIAL) -> dict[str, Any]:
    """Return the metadata as JSON, computing the values that are statistics."""
    items = checkpoint.metadata.items()
    return {key: value.evaluate(evaluator) if isinstance(value, Statistic) else value for key, value in items}


def describe(history: Step | Origin, evaluator: Evaluator = SERIAL) -> dict[str, Any]:
    if isinstance(history, Step):
        inputs = {role: describe(source, evaluator) for role, source in history.inputs.items()}
        return {"operation": history.operation, "parameters": dict(history.parameters), "inputs": inputs}
    identity = {"commit": history.commit} if history.commit else {"fingerprint": fingerprint(history, evaluator)}
    earlier = {"history": history.record["history"]} if "history" in history.record else {}
    return {"name": history.name, **identity, **earlier}


def fingerprint(origin: Origin, evaluator: Evaluator) -> str:
    """Tells inputs apart from their sizes and a few samples. It does not prove that two are equal."""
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
