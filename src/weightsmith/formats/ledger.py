"""What became of every file and tensor of every input.

The operations do not report this. It is found from the result, so that what one of them forgets still shows.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from weightsmith.checkpoint import Checkpoint
from weightsmith.formats.extra_weights import ComputedFile
from weightsmith.formats.file_roles import is_extra_weights
from weightsmith.history import LedgerEntry, Note, Origin, Renaming, SaveChecks, Step, list_origins, walk_history
from weightsmith.naming.peft import strip_wrappers
from weightsmith.sidefiles import LICENCE_FILE
from weightsmith.storage.source import Source, have_equal_bytes
from weightsmith.tensors.graph import Node, walk
from weightsmith.tensors.stored import Stored
from weightsmith.tensors.tensor import Tensor

COMPUTED, COPIED, TAKEN, LEFT_OUT = "computed", "copied", "taken from another input", "left out"


class _Fate(NamedTuple):
    fate: str
    rule: str | None = None
    attention: bool = False  # whether the summary shows it
    warning: bool = False


_UNEXPLAINED = _Fate(LEFT_OUT, "the result does not use them", True, True)


def trace_ledger(result: Checkpoint, former: Iterable[str] = ()) -> tuple[tuple[LedgerEntry, ...], tuple[Note, ...]]:
    """Return the ledger, and notes on the entries that need attention and that no note of the result names.

    `former` has the names of the result's tensors before its format gave them others.
    """
    tracer = _Tracer(result, former)
    for_tensors = _find_default_rules(result.history, lambda checks: checks.unused_tensors)
    for_files = _find_default_rules(result.history, lambda checks: checks.unused_files)
    entries: dict[tuple[_Fate, tuple[str, ...], tuple[str, ...]], list[str]] = defaultdict(list)
    notes = []
    for origin in list_origins(result.history):
        tensors = _group(tracer.trace_tensors(origin, for_tensors.get(origin)))
        files = _group(tracer.trace_files(origin, for_files.get(origin), any(f.fate == COMPUTED for f in tensors)))
        for fate in dict.fromkeys([*files, *tensors]):
            entries[fate, files.get(fate, ()), tensors.get(fate, ())].append(origin.name)
            if fate.attention:
                names = (*files.get(fate, ()), *tensors.get(fate, ()))
                notes.append(Note(f"left out of {origin.name} ({fate.rule})", names, fate.warning, headline=True))
    if copied := tuple(name for name in result.files if is_extra_weights(name) and name not in tracer.rules):
        notes.append(Note("weights beside the model, copied as they are", copied))
    ledger = (
        LedgerEntry(tuple(dict.fromkeys(inputs)), fate.fate, fate.rule, files, tensors)
        for (fate, files, tensors), inputs in entries.items()
    )
    return tuple(ledger), tuple(dict.fromkeys(notes))


def _group(fates: Iterable[tuple[str, _Fate]]) -> dict[_Fate, tuple[str, ...]]:
    groups = defaultdict(list)
    for name, fate in fates:
        groups[fate].append(name)
    return {fate: tuple(names) for fate, names in groups.items()}


def _find_default_rules(
    history: Step | Origin, select: Callable[[SaveChecks], Mapping[str, str]]
) -> dict[Step | Origin, str]:
    """Find for each input the reason that an operation gave for using only a part of it."""
    rules: dict[Step | Origin, str] = {}
    for step in reversed(walk_history(history)):
        for role, source in step.inputs.items() if isinstance(step, Step) else ():
            if rule := select(step.checks).get(role) or rules.get(step):
                rules[source] = rule
    return rules


class _Tracer:
    def __init__(self, result: Checkpoint, former: Iterable[str]) -> None:
        self.result, self.names = result, {*result.tensors, *former}
        packed = (file for file in result.files.values() if isinstance(file, ComputedFile))
        written = [*result.tensors.values(), *(tensor for file in packed for _, tensor in file.tensors)]
        self.reached = _reach([tensor for tensor in written if tensor.computed], COMPUTED)
        self.reached |= _reach([tensor for tensor in written if not tensor.computed], COPIED)
        self.rules = {name: n.text for n in result.notes if not isinstance(n, Renaming) for name in n.names}
        self.new_names: dict[str, list[str]] = defaultdict(list)
        for note in result.notes:
            for old, new in note.pairs if isinstance(note, Renaming) else ():
                self.new_names[old].append(new)
        origins = list_origins(result.history)
        self.labels = {file.label for origin in origins for file in origin.side_files}

    def trace_tensors(self, origin: Origin, default: str | None) -> Iterator[tuple[str, _Fate]]:
        yield from ((name, _Fate(LEFT_OUT, rule)) for name, rule in origin.tensors_left_out.items())
        for name, tensor in origin.tensors.items():
            if fate := self.reached.get(_identify(tensor)) or self._find_fate_of_parts(tensor):
                yield name, _Fate(fate)
                continue
            names = [*walk(name, lambda old: self.new_names.get(old, ())), *_list_inner_names(name)]
            rule = next((self.rules[known] for known in names if known in self.rules), None)
            if default and not rule:
                yield name, _Fate(LEFT_OUT, default)
            elif any(known in self.names for known in names):
                yield name, _Fate(TAKEN, rule)
            else:
                yield name, _Fate(LEFT_OUT, rule) if rule else _UNEXPLAINED

    def _find_fate_of_parts(self, tensor: Tensor) -> str | None:
        """Look for the pieces of a tensor that its format joins from several files."""
        parts = (node for node in _list_nodes([tensor]) if isinstance(node, Stored))
        return next(filter(None, (self.reached.get(_identify(part)) for part in parts)), None)

    def trace_files(self, origin: Origin, default: str | None, is_computed: bool) -> Iterator[tuple[str, _Fate]]:
        yield from ((name, _Fate(COMPUTED if is_computed else COPIED)) for name in origin.weights_by_name)
        yield from ((name, self._trace_file(name, file, default)) for name, file in origin.side_files_by_name.items())
        yield from ((name, _Fate(LEFT_OUT, rule)) for name, rule in origin.files_left_out.items())

    def _trace_file(self, name: str, file: Source, default: str | None) -> _Fate:
        written = self.result.files.get(name)
        if written == file:
            return _Fate(COPIED)
        if file in self.reached:
            return _Fate(self.reached[file])
        if written and (written.label == file.label or written.label not in self.labels):
            return _Fate(COMPUTED)
        fate = TAKEN if written else LEFT_OUT
        if rule := self.rules.get(name):
            return _Fate(fate, rule)
        is_weights, is_licence = is_extra_weights(name), bool(LICENCE_FILE.fullmatch(name))
        if (is_licence or (is_weights and not default)) and not (written and have_equal_bytes(written, file)):
            if is_licence:
                return _Fate(fate, "the result has another input's licence or none, but these terms may apply", True)
            return _Fate(fate, "weights beside the model are merged only when all inputs have them alike", True, True)
        return _Fate(
            fate, None if written else default or "only the side files that the operation takes over are written"
        )


def _list_inner_names(name: str) -> list[str]:
    """List the names of the base's tensor and of its module within the name of an adapter's tensor."""
    inner = strip_wrappers(name)
    return [inner, re.sub(r"\.(lora|vera)_.*", "", inner)]


def _reach(tensors: list[Tensor], fate: str) -> dict[Hashable, str]:
    """Map every node that the tensors need, and every file that they read, to the fate."""
    nodes = _list_nodes(tensors)
    files = (node.source for node in nodes if isinstance(node, Stored))
    return dict.fromkeys([*map(_identify, nodes), *files], fate)


def _list_nodes(tensors: list[Tensor]) -> list[Node]:
    root: Any = tensors
    return walk(root, lambda node: root if node is root else node.inputs)[:-1]


def _identify(node: Node) -> Hashable:
    """Know a stored tensor by its bytes, which stay the same when it is transposed or reshaped."""
    return (node.source, node.offset, node.nbytes) if isinstance(node, Stored) else id(node)
