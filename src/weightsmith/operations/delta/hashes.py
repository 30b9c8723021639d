"""The hashes that an additive delta of ours keeps in its record, where other programs do not look."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.containers.safetensors import DTYPES, TAGS
from weightsmith.formats.delta import schema
from weightsmith.kernels.dtypes import FLOATS, DType
from weightsmith.operations.delta import describe_wrong_base
from weightsmith.tensors.boxes import Grid
from weightsmith.tensors.chunks import CHUNK, Checked, hash_chunks, hash_content
from weightsmith.tensors.evaluator import SERIAL, Evaluator
from weightsmith.tensors.graph import Statistic
from weightsmith.tensors.tensor import Tensor


@dataclass(frozen=True, eq=False)
class DeltaHashes(Statistic[dict[str, Any]]):
    """The hashes of a new delta, which are computed only when the record is written."""

    base: str
    originals: Mapping[str, Tensor]
    differences: Mapping[str, Tensor | None]  # None for those that get no hashes
    target_dtypes: Mapping[str, DType]

    def compute(self, evaluator: Evaluator) -> dict[str, Any]:
        originals = _sign(self.originals, evaluator)
        differences = _sign({name: tensor for name, tensor in self.differences.items() if tensor}, evaluator)
        tensors = {
            name: schema.AdditiveEntry(
                target_dtype=TAGS[self.target_dtypes[name]], delta=differences.get(name), base=originals.get(name)
            )
            for name in self.differences
        }
        hashes = schema.AdditiveHashes(version=1, base=self.base, chunk_elements=CHUNK, tensors=tensors).model_dump()
        return hashes | {"checksum": _compute_checksum(hashes)}


def _sign(tensors: Mapping[str, Tensor], evaluator: Evaluator) -> dict[str, schema.Signature]:
    return {
        name: schema.Signature(dtype=TAGS[tensors[name].dtype], shape=list(tensors[name].shape), hashes=hashes.hex())
        for name, hashes in hash_chunks(tensors, CHUNK, evaluator).items()
    }


def _compute_checksum(hashes: Mapping[str, Any]) -> str:
    """Hash the hashes, so that a damaged record does not put the blame on the base."""
    return hash_content(json.dumps(hashes, sort_keys=True, separators=(",", ":")).encode()).hex()


class HashChecks:
    """Wraps the inputs of an additive delta in nodes that check them as they are read."""

    def __init__(self, base: Checkpoint, delta: Checkpoint, recorded: object) -> None:
        self._base, self._delta, where = base, delta, f"The record in {delta.label}"
        recorded = recorded.evaluate(SERIAL) if isinstance(recorded, DeltaHashes) else recorded
        hashes = dict(recorded) if isinstance(recorded, dict) else {}
        if hashes.pop("checksum", None) != _compute_checksum(hashes):
            raise WeightsmithError(f"{where} is damaged: its hashes do not match their checksum. Download it again.")
        self._hashes = schema.parse(schema.AdditiveHashes, hashes, where)
        if strays := sorted(delta.tensors.keys() ^ self._hashes.tensors.keys()):
            raise WeightsmithError(self._describe_damage(f"it was made with other tensors ({abridge(strays)})"))

    def check_delta(self) -> Checkpoint:
        tensors, unchecked = dict(self._delta.tensors), []
        for name, tensor in self._delta.tensors.items():
            signature = self._hashes.tensors[name].delta
            if not signature or (tensor.is_float and DTYPES[signature.dtype] in FLOATS - {tensor.dtype}):
                unchecked.append(name)
            else:
                tensors[name] = self._check(tensor, signature, self._describe_damage(f"{name} does not match its hash"))
        text = f"not checked for damage, since {self._delta.name} has no hashes for these as they are stored"
        return replace(self._delta, tensors=tensors).with_warning(text, unchecked)

    def check_original(self, name: str, found: Tensor | None) -> Tensor | None:
        """Wrap what the base has for a tensor of the delta, or return None if the delta holds it whole."""
        if (signature := self._hashes.tensors[name].base) is None:
            return None
        if found is None:
            raise WeightsmithError(self._describe_wrong_base(f"it lacks {name}"))
        actual, expected = f"{found.dtype} {list(found.shape)}", f"{DTYPES[signature.dtype]} {signature.shape}"
        problem = "has other values" if actual == expected else f"is {actual} instead of {expected}"
        return self._check(found, signature, self._describe_wrong_base(f"{name} {problem}"))

    def get_target_dtype(self, name: str) -> DType:
        return DTYPES[self._hashes.tensors[name].target_dtype]

    def _check(self, tensor: Tensor, signature: schema.Signature, complaint: str) -> Tensor:
        if (tensor.dtype, list(tensor.shape)) != (DTYPES[signature.dtype], signature.shape):
            raise WeightsmithError(complaint)
        grid = Grid(tensor.shape, self._hashes.chunk_elements)
        return Checked(tensor.dtype, tensor.shape, grid, tensor, bytes.fromhex(signature.hashes), complaint)

    def _describe_wrong_base(self, problem: str) -> str:
        return describe_wrong_base(self._base, self._delta, self._hashes.base, problem)

    def _describe_damage(self, problem: str) -> str:
        return f"{self._delta.label} is damaged: {problem}. Download or make it again."
