"""weightsmith.json: how a folder was made. docs/formats.md specifies it."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import xxhash

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.history import Origin, Step
from weightsmith.tensors.workers import map_in_order
from weightsmith.version import __version__

RECORD = "weightsmith.json"
RECORD_KEY = "weightsmith"  # where a single safetensors file keeps its record
FORMAT_VERSION = 1
SAMPLES, SAMPLE_SIZE = 16, 4096


def build_record(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "weightsmith_version": __version__,
        "kind": checkpoint.kind.value,
        "metadata": dict(checkpoint.metadata),
        "history": describe(checkpoint.history),
        "notes": [asdict(note) for note in checkpoint.notes],
    }


def describe(history: Step | Origin) -> dict[str, Any]:
    if isinstance(history, Step):
        inputs = {role: describe(source) for role, source in history.inputs.items()}
        return {"operation": history.operation, "parameters": dict(history.parameters), "inputs": inputs}
    identity = {"commit": history.commit} if history.commit else {"fingerprint": fingerprint(history)}
    earlier = {"history": history.record["history"]} if "history" in history.record else {}
    return {"name": history.name, **identity, **earlier}


def fingerprint(origin: Origin) -> str:
    """Tells inputs apart from their sizes and a few samples. It does not prove that two are equal."""
    digest = xxhash.xxh3_128()
    for source in origin.weights or origin.side_files:
        size = min(SAMPLE_SIZE, source.size)
        digest.update(source.size.to_bytes(8, "little"))
        offsets = ((source.size - size) * index // (SAMPLES - 1) for index in range(SAMPLES))
        for sample in map_in_order(partial(source.read, size=size), offsets):  # a remote file's, side by side
            digest.update(sample.data)
    return digest.hexdigest()


def check_record(record: Mapping[str, Any], label: str) -> Mapping[str, Any]:
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise WeightsmithError(f"{label} has format version {version}. Upgrade weightsmith to read it.")
    kinds = [kind.value for kind in Kind]
    if version != FORMAT_VERSION or record.get("kind") not in kinds or not isinstance(record.get("metadata"), dict):
        raise WeightsmithError(f"{label} is not a record that weightsmith wrote. Restore it, or remove it.")
    return record
