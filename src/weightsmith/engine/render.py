"""Turning lazy tensors into bytes: tiles on threads, statistics just in time."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.backend import smallest_tile
from weightsmith.kernels.dtypes import FLOAT16, as_bytes
from weightsmith.tensors import boxes
from weightsmith.tensors.boxes import Box
from weightsmith.tensors.prefetching import prefetch
from weightsmith.tensors.statistics import are_equal, list_statistics
from weightsmith.tensors.sums import Rounding, measuring
from weightsmith.tensors.tensor import NotFiniteError, Tensor
from weightsmith.tensors.workers import map_in_order


class Renderer:
    """A `Render` that keeps count of what rounding did. Remote inputs may spill into `scratch`."""

    def __init__(self, scratch: Path | None = None) -> None:
        self.rounding, self._scratch = Rounding(), scratch
        self._unfinished = ExitStack()

    def close(self) -> None:
        """Stop the downloads of calls that a failure left unfinished."""
        self._unfinished.close()

    def __call__(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, memoryview]]:
        downloads = self._unfinished.enter_context(ExitStack())
        prefetcher = downloads.enter_context(prefetch(([tensor] for tensor in tensors.values()), self._scratch))
        steps = {name: step for step, name in enumerate(tensors)}
        needs = {name: list_statistics(tensor) for name, tensor in tensors.items()}
        last_user = {statistic: name for name, statistics in needs.items() for statistic in statistics}

        def tiles() -> Iterator[tuple[str, Tensor, Box]]:
            for name, tensor in tensors.items():
                with _name_failures(name):
                    for statistic in needs[name]:
                        _ = statistic.value  # on this thread, from which its own tiles can spread
                elements = max(tensor.tile, smallest_tile()) if tensor.computed else tensor.tile
                yield from ((name, tensor, box) for box in boxes.tiles(tensor.shape, elements))

        def release(name: str) -> None:
            for statistic in needs.get(name, ()):
                if last_user[statistic] == name:
                    statistic.release()

        previous = ""
        for name, data, rounding in map_in_order(_render_tile, tiles()):
            if name != previous:
                release(previous)
                prefetcher.finished(steps[name] - 1)
            previous = name
            self.rounding.add(rounding)
            yield name, data
        release(previous)
        downloads.close()


def _render_tile(tile: tuple[str, Tensor, Box]) -> tuple[str, memoryview, Rounding]:
    name, tensor, box = tile
    rounding = Rounding()
    with _name_failures(name), measuring(rounding):
        return name, as_bytes(tensor.read(box)), rounding


@contextmanager
def _name_failures(name: str) -> Iterator[None]:
    try:
        yield
    except NotFiniteError as error:
        remedy = "Try `dtype='bfloat16'` or float32, or check" if error.args[0] == FLOAT16 else "Check"
        raise WeightsmithError(f"{name}: {error}. {remedy} the inputs and the scale.") from None


def check_something_changes(checkpoint: Checkpoint) -> None:
    """Usually settled by the first tile of the smallest tensor that was touched."""
    if not checkpoint.baseline or checkpoint.tensors.keys() - checkpoint.baseline.tensors.keys():
        return
    for name, tensor in sorted(checkpoint.tensors.items(), key=lambda item: item[1].size):
        with _name_failures(name):
            if not are_equal(tensor, checkpoint.baseline.tensors[name]):
                return
    raise WeightsmithError(
        f"Nothing would change: every weight comes out as it is in {checkpoint.baseline.label}. Either the update "
        "is zero (are two of the inputs the same?), or it is too small for the dtype (try `dtype='float32'`)."
    )
