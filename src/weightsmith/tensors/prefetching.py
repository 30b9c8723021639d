"""Telling storage which remote bytes are about to be read. It is a forecast: a wrong one costs only time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from weightsmith.storage.prefetch import ByteRange, Prefetcher
from weightsmith.storage.remote import RemoteFile
from weightsmith.tensors.boxes import Box, Shape, along, c_strides, extent, whole
from weightsmith.tensors.stored import Stored, span
from weightsmith.tensors.tensor import Node, Tensor
from weightsmith.tensors.views import Concatenate, Permute, Reshape, Slice, Take


def prefetch(steps: Iterable[Iterable[Tensor]], scratch: Path | None = None) -> Prefetcher:
    """Within this block the tensors should be read step by step, each from front to back. Local ones are ignored."""
    statistics: set[int] = set()
    return Prefetcher([list(_needs(step, statistics)) for step in steps], scratch)


def _needs(tensors: Iterable[Tensor], statistics: set[int]) -> Iterator[ByteRange]:
    seen: set[object] = set()

    def visit(node: Node, shape: Shape, box: Box, once: bool) -> Iterator[ByteRange]:
        if not _is_remote(node) or id(node) in statistics:
            return
        if hasattr(node, "release"):  # a statistic (that module imports this one): it makes its own passes, once
            statistics.add(id(node))
            box, once = whole(shape), False
        elif isinstance(node, Tensor) and node.shape != shape:
            shape, box = node.shape, whole(node.shape)
        if 0 in extent(box) or (key := (id(node), repr(box), once)) in seen:
            return
        seen.add(key)
        if isinstance(node, Stored):
            yield _need(node, box, once)
        elif isinstance(node, Slice | Reshape | Permute | Take | Concatenate):
            for inner, inner_box in _inner_boxes(node, box):
                yield from visit(inner, inner.shape, inner_box, once)
        else:  # arithmetic mostly reads the same box of each operand of its own shape
            for inner_node in node.inputs:
                yield from visit(inner_node, shape, box, once)

    for tensor in tensors:
        yield from visit(tensor, tensor.shape, whole(tensor.shape), True)


def _is_remote(node: Node) -> bool:
    """Remembered, since a layer's experts may all be slices of one large graph."""
    memo = vars(node)
    if "_is_remote" not in memo:
        own = isinstance(node, Stored) and isinstance(node.source, RemoteFile)
        memo["_is_remote"] = own or any(map(_is_remote, node.inputs))
    return bool(memo["_is_remote"])


def _inner_boxes(view: Slice | Reshape | Permute | Take | Concatenate, box: Box) -> Iterator[tuple[Tensor, Box]]:
    if isinstance(view, Concatenate):
        start, stop = box[view.axis].start, box[view.axis].stop
        for part in view.parts:
            size = part.shape[view.axis]
            if start < size and stop > 0:
                yield part, along(box, view.axis, max(start, 0), min(stop, size))
            start, stop = start - size, stop - size
    elif isinstance(view, Slice):
        yield view.inner, tuple(slice(a.start + by, a.stop + by) for a, by in zip(box, view.corner, strict=True))
    elif isinstance(view, Permute):
        yield view.inner, tuple(box[view.axes.index(axis)] for axis in range(len(box)))
    elif isinstance(view, Reshape) and view.shape and view.inner.shape:
        yield view.inner, _around(box, view.shape, view.inner.shape)
    else:
        yield view.inner, whole(view.inner.shape)


def _around(box: Box, shape: Shape, other: Shape) -> Box:
    """A box of the other shape that holds the same elements, and perhaps more."""
    ends = np.ravel_multi_index([(axis.start, axis.stop - 1) for axis in box], shape)
    bounds = [slice(int(first), int(last) + 1) for first, last in np.unravel_index(ends, other)]
    wide = next((axis for axis, size in enumerate(extent(tuple(bounds))) if size > 1), len(other))
    return (*bounds[: wide + 1], *whole(other[wide + 1 :]))


def _need(tensor: Stored, box: Box, once: bool) -> ByteRange:
    assert isinstance(tensor.source, RemoteFile)
    strides, width = tensor.strides or c_strides(tensor.shape), tensor.dtype.itemsize
    start = tensor.offset + width * sum(axis.start * stride for axis, stride in zip(box, strides, strict=True))
    return ByteRange(tensor.source, start, start + width * span(extent(box), strides), once)
