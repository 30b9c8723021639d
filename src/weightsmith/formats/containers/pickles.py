"""The one unpickler. It imports nothing, and calls only the constructors that its caller hands it.

Python's own cannot serve: it loads array data that sits inside a pickle, and has no limits.
"""

import io
import pickletools
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from weightsmith import limits
from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.contents import make_damage_error, make_length_error
from weightsmith.storage.source import Source

LONGEST_INLINE = 1 << 16  # bytes; longer strings stay in the file

# Nothing is ever called, so this list is no defence. It tells users that a file is not what it claims.
_RUNS_CODE = (
    *(f"{module}." for module in ("os", "posix", "nt", "subprocess", "sys", "runpy", "socket", "shutil")),
    *(f"{module}." for module in ("importlib", "ctypes", "pty", "webbrowser", "marshal", "pickle", "_pickle")),
    *(f"builtins.{name}" for name in ("eval", "exec", "compile", "open", "__import__")),
)


@dataclass(frozen=True)
class Global:
    """A class or function that the file names."""

    name: str


@dataclass(eq=False)
class Opaque:
    """An object that was not built."""

    maker: Any
    arguments: Any = field(repr=False)
    state: Any = field(default=None, repr=False)
    items: list[Any] = field(default_factory=list, repr=False)

    @property
    def name(self) -> str:
        """The full name of its class or function."""
        return self.maker.name if isinstance(self.maker, Global) else ""

    def __getitem__(self, attribute: str) -> Any:
        """Look up an attribute in the state, which for a class with slots is a pair that has those second."""
        return (self.state[1] if isinstance(self.state, tuple) else self.state)[attribute]

    __iter__ = None  # which `__getitem__` would otherwise provide


@dataclass(frozen=True)
class Blob:
    """A long string, left in the file."""

    offset: int
    size: int
    is_text: bool


class Persistent:
    """What a caller makes of a reference to data outside the pickle."""


Constructors = Mapping[str, Callable[..., Any]]

_CONSTANTS = {b"N": None, b"\x88": True, b"\x89": False, b")": ()}
_NUMBERS = {b"K": "<B", b"M": "<H", b"J": "<i", b"G": ">d"}
_TEXT_LENGTHS = {b"\x8c": 1, b"X": 4, b"\x8d": 8, b"U": 1, b"T": 4}
_BYTES_LENGTHS = {b"C": 1, b"B": 4, b"\x8e": 8, b"\x96": 8}
_SHORT_TUPLES = {b"\x85": 1, b"\x86": 2, b"\x87": 3}
_PUT_WIDTHS = {b"q": 1, b"r": 4}
_GET_WIDTHS = {b"h": 1, b"j": 4}
_SKIPPED = {b"\x80": 1, b"\x95": 8}  # the protocol's number, a frame's length

_RUN = 1024  # instructions that are counted at a time, without being run
_RUNS_BETWEEN_COUNTS = 64


def load(
    file: io.BufferedReader,
    source: Source,
    constructors: Constructors | None = None,
    persistent: Callable[[Any], Any] | None = None,
    longest_inline: int = LONGEST_INLINE,
    steps: limits.Limit | None = None,
) -> Any:
    """Load the pickle (protocols 2 to 5) at the file's position, which is left just past it."""
    try:
        return _Machine(file, source, constructors or {}, persistent, longest_inline).run(steps or limits.PICKLE_STEPS)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise make_damage_error(source, f"its pickle makes no sense near byte {file.tell():,}") from None


def walk(value: Any, source: Source) -> Iterator[Any]:
    """Yield each object inside an unpickled value, once."""
    seen, pending = set(), [(value, 0)]
    while pending:
        value, depth = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        limits.PICKLE_NESTING.check(depth, source.label)
        yield value
        if isinstance(value, Opaque):
            value = (value.arguments, value.state, value.items)
        if isinstance(value, dict | list | tuple):
            pending += [(inner, depth + 1) for inner in (value.values() if isinstance(value, dict) else value)]


class _Machine:
    def __init__(
        self,
        file: io.BufferedReader,
        source: Source,
        constructors: Constructors,
        persistent: Callable[[Any], Any] | None,
        longest_inline: int,
    ) -> None:
        self.file, self.source, self.persistent, self.longest_inline = file, source, persistent, longest_inline
        self.constructors = {"collections.OrderedDict": _build_ordered_dict, **constructors}
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.loaded = 0

    def run(self, limit: limits.Limit) -> Any:
        stack, memo = self.stack, self.memo
        next_count = _RUNS_BETWEEN_COUNTS * _RUN
        for step in range(limit.most):
            if step == next_count:
                next_count = self.count_ahead(step, limit) + _RUNS_BETWEEN_COUNTS * _RUN
            code = self.take(1)
            if code in _PUT_WIDTHS:
                memo[self.count(_PUT_WIDTHS[code])] = stack[-1]
            elif code in _GET_WIDTHS:
                stack.append(memo[self.count(_GET_WIDTHS[code])])
            elif code in _NUMBERS:
                stack += struct.unpack(_NUMBERS[code], self.take(struct.calcsize(_NUMBERS[code])))
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif code in _TEXT_LENGTHS:
                stack.append(self.read_string(self.count(_TEXT_LENGTHS[code]), is_text=True))
            elif code in _BYTES_LENGTHS:
                stack.append(self.read_string(self.count(_BYTES_LENGTHS[code]), is_text=False))
            elif code in _SHORT_TUPLES:
                stack.append(tuple(self.pop(_SHORT_TUPLES[code])))
            elif code in _SKIPPED:
                self.take(_SKIPPED[code])
            elif code == b".":  # STOP
                return stack.pop()
            else:
                self.build(code)
        raise limit.refusal(self.source.label)

    def count_ahead(self, steps: int, limit: limits.Limit) -> int:
        """Count the instructions of fixed length that come next, so that a huge list is refused without being built."""
        start = position = self.file.tell()
        while run := _compile_run().match(self.file.read(9 * _RUN)):
            steps, position = steps + _RUN, self.file.seek(position + run.end())
            limit.check(steps, self.source.label)
        self.file.seek(start)
        return steps

    def build(self, code: bytes) -> None:
        stack = self.stack
        match code:
            case b"(":  # MARK
                self.marks.append(len(stack))
                limits.PICKLE_NESTING.check(len(self.marks), self.source.label)
            case b"t" | b"\x91":  # TUPLE, FROZENSET
                stack.append(tuple(self.pop_to_mark()))
            case b"R" | b"\x81":  # REDUCE, NEWOBJ
                stack.append(self.call(*self.pop(2)))
            case b"\x92":  # NEWOBJ_EX
                maker, *arguments = self.pop(3)
                stack.append(Opaque(maker, arguments))
            case b"Q" if self.persistent:  # BINPERSID
                stack.append(self.persistent(stack.pop()))
            case b"\x94":  # MEMOIZE
                self.memo[len(self.memo)] = stack[-1]
            case b"}":  # EMPTY_DICT
                stack.append({})
            case b"]" | b"\x8f":  # EMPTY_LIST, EMPTY_SET
                stack.append([])
            case b"a" | b"s":  # APPEND, SETITEM
                self.extend(self.pop(1 if code == b"a" else 2))
            case b"e" | b"u" | b"\x90":  # APPENDS, SETITEMS, ADDITEMS
                self.extend(self.pop_to_mark())
            case b"b":  # BUILD; a state dict's own attributes say nothing about its weights
                state = stack.pop()
                if isinstance(stack[-1], Opaque):
                    stack[-1].state = state
            case b"c":  # GLOBAL
                module, name = (self.file.readline(1000).decode().removesuffix("\n") for _ in range(2))
                stack.append(self.find(module, name))
            case b"\x93":  # STACK_GLOBAL
                stack.append(self.find(*self.pop(2)))
            case b"\x8a":  # LONG1
                stack.append(int.from_bytes(self.take(self.count(1)), "little", signed=True))
            case b"0":  # POP
                stack.pop()
            case b"1":  # POP_MARK
                self.pop_to_mark()
            case _:
                raise ValueError(code)

    def take(self, size: int) -> bytes:
        data = self.file.read(size)
        if len(data) < size:
            raise make_length_error(self.source, self.source.size + size - len(data))
        return data

    def count(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def read_string(self, size: int, is_text: bool) -> str | bytes | Blob:
        if size > self.longest_inline:
            offset = self.file.tell()
            if offset + size > self.source.size:
                raise make_length_error(self.source, offset + size)
            self.file.seek(offset + size)
            return Blob(offset, size, is_text)
        self.loaded += size
        limits.PICKLE.check(self.loaded, self.source.label)
        return self.take(size).decode() if is_text else self.take(size)

    def pop(self, count: int) -> list[Any]:
        if count > len(self.stack):
            raise IndexError
        start = len(self.stack) - count
        popped = self.stack[start:]
        del self.stack[start:]
        return popped

    def pop_to_mark(self) -> list[Any]:
        return self.pop(len(self.stack) - self.marks.pop())

    def extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, dict):
            target.update(zip(map(_check_key, items[::2]), items[1::2], strict=True))
        else:
            (target.items if isinstance(target, Opaque) else target).extend(items)

    def find(self, module: str, name: str) -> Global:
        full_name = ".".join(("builtins" if module == "__builtin__" else module, name))
        if full_name.startswith(_RUNS_CODE):
            raise WeightsmithError(
                f"{self.source.label} is a pickle that calls {full_name}, which weights never need. "
                "Nothing was run. Do not load this file with other tools either."
            )
        return Global(full_name)

    def call(self, maker: Any, arguments: Any) -> Any:
        if isinstance(maker, Global) and maker.name in self.constructors:
            return self.constructors[maker.name](*arguments)
        return Opaque(maker, arguments)


@cache
def _compile_run() -> re.Pattern[bytes]:
    """Compile a pattern for `_RUN` instructions of fixed length, which is 9 bytes at most."""
    codes = dict.fromkeys((0, 1, 2, 4, 8), b"")
    for opcode in pickletools.opcodes:
        if (width := opcode.arg.n if opcode.arg else 0) in codes and opcode.name != "STOP":
            codes[width] += re.escape(opcode.code.encode("latin-1"))
    choices = b"|".join(b"[%b]" % group + b"." * width for width, group in codes.items())
    return re.compile(b"(?:%b){%d}" % (choices, _RUN), re.DOTALL)


def _build_ordered_dict(pairs: Any = ()) -> dict[Any, Any]:
    """Build a dict from Python 2's list of items, and empty the list so that repeating the call costs nothing."""
    items = {_check_key(key): value for key, value in pairs}
    if isinstance(pairs, list):
        pairs.clear()
    elif pairs:
        raise TypeError
    return items


def _check_key(key: Any) -> Any:
    """Make a key safe to hash: a deep tuple can overflow the C stack, and huge integers can be made to collide."""
    is_plain = isinstance(key, str | Opaque) or (isinstance(key, int) and abs(key) < 2**60)
    return key if is_plain else Opaque(None, key)
