"""A parameter of the model in memory, as a reversible view of the tensors on disk."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import concatenate, narrow, permute, reshape

View = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ParameterView:
    """Each group is one tensor, or with `stacked` one per expert. The groups are joined along `axis`."""

    groups: tuple[tuple[str, ...], ...]
    stacked: bool = False
    axis: int = 0
    chunk: tuple[int, int] | None = None  # this one of so many equal parts along `axis`
    exchanged: tuple[int, int] | None = None  # two axes
    unsupported: str | None = None  # the conversion that transformers applies, where we cannot

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group]

    def fits(self, tensors: Mapping[str, Tensor]) -> bool:
        shapes = [{self._stack(group, tensors[name]) for name in group} for group in self.groups]
        across = {shape[: self.axis] + shape[self.axis + 1 :] for group in shapes for shape in group}
        return all(len(group) == 1 for group in shapes) and len(across) == 1

    def gather(self, tensors: Mapping[str, Tensor]) -> Tensor:
        groups = ([tensors[name] for name in group] for group in self.groups)
        parts = [concatenate([reshape(t, (1, *t.shape)) for t in g]) if self.stacked else g[0] for g in groups]
        if self.chunk:
            return narrow(parts[0], self.axis, *self._find_bounds(parts[0]))
        return self._exchange(concatenate(parts, self.axis) if len(parts) > 1 else parts[0])

    def scatter(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, View]]:
        """Give each stored tensor a function that takes its share of anything shaped like the parameter."""
        start = 0
        for group in self.groups:
            first = tensors[group[0]]
            if self.chunk:
                yield group[0], partial(self._pad, first)
            elif not self.stacked and len(self.groups) == 1:
                yield group[0], self._exchange
            else:
                stop = start + self._stack(group, first)[self.axis]
                yield from ((name, partial(self._take_share, start, stop, i)) for i, name in enumerate(group))
                start = stop

    def _stack(self, group: tuple[str, ...], member: Tensor) -> Shape:
        return (len(group), *member.shape) if self.stacked else member.shape

    def _exchange(self, tensor: Tensor) -> Tensor:
        if not self.exchanged:
            return tensor
        axes, (first, second) = list(range(len(tensor.shape))), self.exchanged
        axes[first], axes[second] = axes[second], axes[first]
        return permute(tensor, axes)

    def _take_share(self, start: int, stop: int, expert: int, tensor: Tensor) -> Tensor:
        part = narrow(self._exchange(tensor), self.axis, start, stop)
        return reshape(narrow(part, 0, expert, expert + 1), part.shape[1:]) if self.stacked else part

    def _find_bounds(self, stored: Tensor) -> tuple[int, int]:
        assert self.chunk
        index, count = self.chunk
        size = -(-stored.shape[self.axis] // count)
        return index * size, (index + 1) * size

    def _pad(self, stored: Tensor, tensor: Tensor) -> Tensor:
        (start, stop), blank = self._find_bounds(stored), zeros(tensor.dtype, stored.shape)
        before, after = narrow(blank, self.axis, 0, start), narrow(blank, self.axis, stop, stored.shape[self.axis])
        return concatenate([before, tensor, after], self.axis)


def view_directly(name: str) -> ParameterView:
    return ParameterView(((name,),))
