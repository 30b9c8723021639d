"""The nodes of the lazy graph. Tensors are one kind; statistics, which need a whole tensor, are the other."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from weightsmith.storage.prefetch import ByteRange
from weightsmith.tensors.boxes import Box, Grid, split_into_tiles

if TYPE_CHECKING:
    from weightsmith.tensors.evaluator import Evaluator

Value = TypeVar("Value")

SMALL_VALUE = 1024  # bytes

_UNKNOWN: Any = object()
_holding = threading.Lock()


@dataclass(frozen=True, eq=False)
class Node:
    """A vertex of the graph. Its edges are the nodes among its fields, also inside tuples."""

    is_tensor = False
    is_stored = False

    @property
    def key(self) -> Hashable:
        """What tells it from other nodes while it lives. Comparing whole graphs would be too slow."""
        return id(self)

    @cached_property
    def inputs(self) -> tuple["Node", ...]:
        return tuple(_find_nodes(tuple(getattr(self, field.name) for field in fields(self))))

    @cached_property
    def operands(self) -> Sequence["Node"]:
        """The tensors that it reads itself, and not through a statistic."""
        direct = (node for node in self.inputs if not isinstance(node, Statistic))
        return [operand for node in direct for operand in ([node] if node.is_tensor else node.operands)]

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
    is_slow = False  # it takes too long for a run that is stopped to wait for it

    @abstractmethod
    def compute(self, evaluator: "Evaluator") -> Value:
        """Compute the value, spreading the work with `evaluator.map`."""

    def evaluate(self, evaluator: "Evaluator") -> Value:
        value: Value = vars(self).get("_value", _UNKNOWN)
        if value is _UNKNOWN:
            with self._lock:
                if (value := vars(self).get("_value", _UNKNOWN)) is _UNKNOWN:
                    value = vars(self)["_value"] = self.compute(evaluator.for_statistics)
        return value

    @property
    def _lock(self) -> threading.Lock:
        lock: threading.Lock = vars(self).setdefault("_mutex", threading.Lock())
        return lock

    @property
    def is_known(self) -> bool:
        return "_value" in vars(self)

    def hold(self) -> None:
        """Keep the value until one more `release`, since files that are written at once may share it."""
        with _holding:
            vars(self)["_holders"] = vars(self).get("_holders", 0) + 1

    def release(self) -> None:
        with _holding:
            vars(self)["_holders"] = holders = max(0, vars(self).get("_holders", 0) - 1)
            if not holders and self.is_known and not self._is_worth_keeping(vars(self)["_value"]):
                del vars(self)["_value"]

    def _is_worth_keeping(self, value: Value) -> bool:
        return False

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False)
class Reduction(Statistic[Value]):
    """A statistic that is added up block by block, so that several of them can share one pass over their inputs."""

    @property
    @abstractmethod
    def grid(self) -> Grid: ...

    @abstractmethod
    def start(self) -> Any:
        """Return the total of no blocks."""

    @abstractmethod
    def measure(self, box: Box, evaluator: "Evaluator") -> Any:
        """Compute one block's part, on any thread."""

    @abstractmethod
    def add(self, total: Any, box: Box, part: Any) -> None:
        """Add a part to the total. The blocks come in order."""

    @abstractmethod
    def finish(self, total: Any, evaluator: "Evaluator") -> Value: ...

    def compute(self, evaluator: "Evaluator") -> Value:
        value: Value = _reduce([self], evaluator)[0]
        return value

    def _is_worth_keeping(self, value: Value) -> bool:
        """Keep a few numbers for good, since another file may need them and they took a whole pass."""
        return np.asarray(value).nbytes <= SMALL_VALUE


def evaluate_together(reductions: Sequence[Reduction[Any]], evaluator: "Evaluator") -> None:
    """Evaluate reductions that have the same grid in one pass."""
    with ExitStack() as locks:
        for reduction in sorted(reductions, key=id):  # in one order on all threads
            locks.enter_context(reduction._lock)
        if unknown := [reduction for reduction in reductions if not reduction.is_known]:
            for reduction, value in zip(unknown, _reduce(unknown, evaluator.for_statistics), strict=True):
                vars(reduction)["_value"] = value


def _reduce(reductions: Sequence[Reduction[Any]], evaluator: "Evaluator") -> list[Any]:
    shared, grid = find_shared(reductions), reductions[0].grid

    def measure(box: Box, worker: "Evaluator") -> tuple[Box, list[Any]]:
        worker = worker.begin_tile(shared)
        return box, [reduction.measure(box, worker) for reduction in reductions]

    totals = [reduction.start() for reduction in reductions]
    for box, parts in evaluator.map(measure, split_into_tiles(grid.shape, grid.elements)):
        for reduction, total, part in zip(reductions, totals, parts, strict=True):
            reduction.add(total, box, part)
    return [reduction.finish(total, evaluator) for reduction, total in zip(reductions, totals, strict=True)]


def find_shared(roots: Iterable[Node]) -> frozenset[Hashable]:
    """Find the keys of the tensors that more than one node reads in a tile of the roots."""
    readers: Counter[Hashable] = Counter()
    waiting = list(roots)
    while waiting:
        for key, operand in {operand.key: operand for operand in waiting.pop().operands}.items():
            readers[key] += 1
            if readers[key] == 1:
                waiting.append(operand)
    return frozenset(key for key, count in readers.items() if count > 1)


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
