"""The nodes of the lazy graph. Tensors are one kind; statistics, which need a whole tensor, are the other."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from weightsmith.storage.prefetch import ByteRange
from weightsmith.tensors.boxes import Box

if TYPE_CHECKING:
    from weightsmith.tensors.evaluator import Evaluator

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Node:
    """A vertex of the graph. Its edges are the nodes among its fields, also inside tuples."""

    @cached_property
    def inputs(self) -> tuple["Node", ...]:
        return tuple(_find_nodes(tuple(getattr(self, field.name) for field in fields(self))))

    @cached_property
    def is_remote(self) -> bool:
        return any(node.is_remote for node in self.inputs)

    @property
    def rereads(self) -> bool:
        """Whether it may go over its inputs several times."""
        return False

    @property
    def bounds(self) -> Box:
        return ()

    def locate_inputs(self, box: Box) -> Iterable[tuple["Node", Box]]:
        """List the boxes of the inputs that a box needs. Arithmetic mostly reads the same box of each operand."""
        return ((node, box if node.bounds == self.bounds else node.bounds) for node in self.inputs)

    def locate_bytes(self, box: Box, once: bool) -> Iterable[ByteRange]:
        """List the ranges of remote files that this node reads itself."""
        return ()


def _find_nodes(value: object) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _find_nodes(item)


@dataclass(frozen=True, eq=False)
class Statistic(Node, ABC, Generic[Value]):
    """A value that is computed once, and shared by all the tiles that need it until it is released."""

    rereads = True

    @abstractmethod
    def compute(self, evaluator: "Evaluator") -> Value:
        """Compute the value, spreading the work with `evaluator.map`."""

    def evaluate(self, evaluator: "Evaluator") -> Value:
        memo = vars(self)
        with memo.setdefault("_lock", threading.Lock()):
            if "_value" not in memo:
                memo["_value"] = self.compute(evaluator.uncounted)
            value: Value = memo["_value"]
        return value

    def release(self) -> None:
        vars(self).pop("_value", None)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def walk(root: Value, list_children: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """List each object of a graph once, after its children. The graph may be deeper than Python can recurse."""
    order, seen, path = [], {id(root)}, [(root, iter(list_children(root)))]
    while path:
        for child in path[-1][1]:
            if id(child) not in seen:
                seen.add(id(child))
                path.append((child, iter(list_children(child))))
                break
        else:
            order.append(path.pop()[0])
    return order


def list_statistics(node: Node) -> list[Statistic[Any]]:
    """List every statistic that a node needs, each after those that it needs itself."""
    memo = vars(node)  # remembered, since the experts of a layer can share one large graph
    if "_needs" not in memo:
        memo["_needs"] = tuple(dict.fromkeys(need for source in node.inputs for need in list_statistics(source)))
    return [*memo["_needs"], node] if isinstance(node, Statistic) else list(memo["_needs"])


def forecast_reads(steps: Iterable[Iterable[Node]]) -> list[list[ByteRange]]:
    """List the remote bytes that each step will read. A wrong forecast costs only time."""
    seen: set[object] = set()

    def visit(node: Node, box: Box, step: int, once: bool) -> Iterator[ByteRange]:
        is_statistic = isinstance(node, Statistic)  # computed for one step only
        if node.is_remote and (key := id(node) if is_statistic else (id(node), repr(box), step, once)) not in seen:
            seen.add(key)
            yield from node.locate_bytes(box, once)
            for inner, inner_box in node.locate_inputs(box):
                if all(axis.stop > axis.start for axis in inner_box):
                    yield from visit(inner, inner_box, step, once and not node.rereads)

    return [
        [need for node in nodes for need in visit(node, node.bounds, step, True)] for step, nodes in enumerate(steps)
    ]
