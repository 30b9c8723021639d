"""The passes over the inputs that some tensors need before their tiles, and what is worth keeping between them."""

from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from weightsmith.tensors.caches import Allowance, KeptTensor
from weightsmith.tensors.graph import Node, Reduction, Statistic, evaluate_together, list_statistics, walk

if TYPE_CHECKING:
    from weightsmith.tensors.evaluator import Evaluator
    from weightsmith.tensors.tensor import Tensor

MOST_IN_A_PASS = 6  # reductions, each of which may hold a few MB of histograms
LEAST_SHARE_KEPT = 0.5  # of the stored inputs; less would not repay the bookkeeping


class Keep(NamedTuple):
    tensor: "Tensor"
    first: int  # the numbers of the passes that read it; the tiles come after the last pass
    last: int


Kept = dict[Hashable, KeptTensor]


class Passes:
    """Computes the statistics of each group of tensors in turn, and frees them after the last group that needs them."""

    def __init__(self, groups: Sequence[Sequence["Tensor"]], evaluator: "Evaluator", look_ahead: bool) -> None:
        self._groups, self._evaluator = groups, evaluator
        self._needs = [[*dict.fromkeys(need for t in group for need in list_statistics(t))] for group in groups]
        self._last_steps = {need: step for step, needs in enumerate(self._needs) for need in needs}
        self._held: set[Statistic[Any]] = set()
        self._kept: dict[int, Kept] = {}
        self._background = ThreadPoolExecutor(1, "weightsmith-ahead") if look_ahead and evaluator.workers else None
        self._ahead: dict[int, Future[None]] = {}

    def prepare(self, step: int) -> Kept:
        """Compute what a group's tiles need, and return the tensors that are kept for them."""
        self._hold(step)
        if step in self._ahead:
            self._ahead.pop(step).result()
        else:
            self._run(step)
        if self._background and step + 1 < len(self._groups) and self._can_run_ahead(step + 1):
            self._hold(step + 1)
            self._ahead[step + 1] = self._background.submit(self._run, step + 1)
        return self._kept[step]

    def finish(self, step: int) -> None:
        for tensor in self._kept.pop(step).values():
            tensor.close()
        for need in self._needs[step]:
            if self._last_steps[need] == step:
                self._held.remove(need)
                need.release()

    def close(self) -> None:
        """After a failure some tiles may still run, and would compute a statistic again if it were released now."""
        if self._background and self._evaluator.workers:
            self._background.shutdown(wait=False, cancel_futures=True)  # it ends when the workers do
            if self._held or self._kept:
                self._evaluator.workers.after_closing.callback(self._free)
        else:
            self._free()

    def _free(self) -> None:
        while self._held:
            self._held.pop().release()
        for tensor in [tensor for kept in [*self._kept.values()] for tensor in [*kept.values()]]:
            tensor.close()

    def _hold(self, step: int) -> None:
        for need in self._needs[step]:
            if need not in self._held:
                need.hold()
                self._held.add(need)

    def _can_run_ahead(self, step: int) -> bool:
        """Tell whether a group has a pass to overlap with the tiles before it. Remote bytes come in one order only."""
        needs = self._needs[step]
        return any(isinstance(need, Reduction) for need in needs) and not any(n.is_slow or n.is_remote for n in needs)

    def _run(self, step: int) -> None:
        kept, needs = self._kept.setdefault(step, {}), self._needs[step]
        if not needs:
            return
        passes, evaluator = plan_passes(needs), replace(self._evaluator, kept=kept)
        keeps = plan_keeping(passes, self._groups[step]) if any(isinstance(n, Reduction) for n in needs) else []
        has_passes = any(isinstance(need, Reduction) and not need.is_known for need in needs)
        allowance = evaluator.workers.allowance if evaluator.workers and has_passes else Allowance(0)
        stored = sum(keep.tensor.nbytes for keep in keeps if keep.tensor.is_stored)
        keeps = [keep for keep in keeps if not keep.tensor.is_stored or LEAST_SHARE_KEPT * stored <= allowance.size]
        for tensor, _, _ in keeps:
            kept[tensor.key] = KeptTensor(tensor, allowance, has_passes and not tensor.is_stored, evaluator.scratch)
        for number, statistics in enumerate(passes):
            if reductions := [statistic for statistic in statistics if isinstance(statistic, Reduction)]:
                evaluate_together(reductions, evaluator)
            else:
                statistics[0].evaluate(evaluator)
            for tensor in (keep.tensor for keep in keeps if keep.last == number):
                kept.pop(tensor.key).close()


def plan_passes(statistics: Sequence[Statistic[Any]]) -> list[list[Statistic[Any]]]:
    """Group the reductions that can share a pass. Each statistic is given, and comes, after those that it needs."""
    depths: dict[Node, int] = {}
    groups: dict[Hashable, list[Statistic[Any]]] = {}
    for statistic in statistics:
        depths[statistic] = depth = 1 + max((depths.get(need, 0) for need in list_statistics(statistic)), default=0)
        key = (depth, statistic.grid) if isinstance(statistic, Reduction) else statistic
        groups.setdefault(key, []).append(statistic)
    ordered = sorted(groups.values(), key=lambda group: depths[group[0]])
    return [group[at : at + MOST_IN_A_PASS] for group in ordered for at in range(0, len(group), MOST_IN_A_PASS)]


def plan_keeping(passes: Sequence[Sequence[Statistic[Any]]], tensors: Sequence["Tensor"]) -> list[Keep]:
    """Choose, among the tensors that several passes read, the stored ones and the results of earlier merges.

    Remote bytes are left to the prefetcher.
    """
    spans: dict[Hashable, Keep] = {}

    def list_operands(node: Node) -> Sequence[Node]:
        return () if node.key in spans else node.operands  # what lies below a kept tensor is not read again

    for number, roots in enumerate([*passes, tensors]):
        if number < len(passes) and not isinstance(roots[0], Reduction):
            continue
        results = {found.key for root in roots for found in _find_results(root)} if number < len(passes) else set()
        for node in [node for root in roots for node in walk(root, list_operands)]:
            if node.key in spans:
                spans[node.key] = spans[node.key]._replace(last=number)
            elif (node.is_stored and not node.is_remote) or node.key in results:
                spans[node.key] = Keep(cast("Tensor", node), number, number)
    return [keep for keep in spans.values() if keep.last > keep.first and keep.tensor.size]


def _find_results(node: Node) -> Iterable[Node]:
    """Find what a reduction reads that took a reduction itself. Recomputing it would make a chain quadratic."""
    for operand in filter(_follows_reduction, node.operands):
        # Go down through the differences and views, so that their common source is kept once.
        while len(sources := {n.key: n for n in operand.inputs if _follows_reduction(n)}) == 1:
            if isinstance(source := sources.popitem()[1], Statistic):
                break
            operand = source
        if operand.operands:
            yield operand


def _follows_reduction(node: Node) -> bool:
    return any(isinstance(need, Reduction) for need in list_statistics(node))
