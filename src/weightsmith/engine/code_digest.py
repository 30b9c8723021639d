"""A digest of the user's function, so that a run is never resumed with other code than it began with."""

import dis
import importlib.util
import pickle
import site
import sys
import sysconfig
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import xxhash


def digest_code(function: Callable[..., Any]) -> str:
    """Hash the function's bytecode and all that it refers to. What cannot be hashed never gives one digest twice."""
    hasher = xxhash.xxh3_128()
    try:
        _CodePickler(hasher.update, function).dump(function)
    except Exception:  # pickling raises whatever an object's own methods do
        return uuid.uuid4().hex
    return hasher.hexdigest()


class _CodePickler(pickle.Pickler):
    """Writes the user's functions, classes and modules by their contents, and those of libraries by their names."""

    def __init__(self, write: Callable[[Any], None], root: object) -> None:
        super().__init__(SimpleNamespace(write=write))
        self._home = _find_package(getattr(getattr(root, "func", root), "__module__", None))
        self._described: set[str] = set()

    def persistent_id(self, value: Any) -> Any:
        """Leave out what differs between processes: the order of a set, and which equal strings are one object."""
        if isinstance(value, set | frozenset):
            return repr(sorted(map(repr, value))).encode()
        return repr(value).encode() if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        """Give the contents as the state of an empty dict, since a state may refer to its own object."""
        if isinstance(value, ModuleType):
            contents: Any = self._describe_package(_find_package(value.__name__)), value.__name__
        elif isinstance(value, CodeType):
            imported = (step.argval for step in dis.get_instructions(value) if step.opname == "IMPORT_NAME")
            packages = [self._describe_package(_find_package(name)) for name in imported]
            contents = value.co_code, value.co_consts, value.co_names, value.co_varnames, packages
        elif isinstance(value, MethodType):
            contents = value.__func__, value.__self__
        elif isinstance(value, property | staticmethod | classmethod):
            contents = [value.fget if isinstance(value, property) else value.__func__]
        elif not (isinstance(value, FunctionType | type) and self._is_users(_find_package(value.__module__))):
            wrapped = getattr(value, "__dict__", {}).get("__wrapped__")  # as a cache or Numba leaves it
            contents = [type(value).__qualname__, wrapped] if wrapped else None
        elif isinstance(value, type):
            members = {name: member for name, member in vars(value).items() if callable(member) or name[:2] != "__"}
            contents = value.__bases__, members
        else:
            used = {name: value.__globals__[name] for name in _list_names(value.__code__) if name in value.__globals__}
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            package = self._describe_package(_find_package(value.__globals__.get("__package__")))
            contents = value.__code__, value.__defaults__, value.__kwdefaults__, cells, used, package
        return NotImplemented if contents is None else (dict, (), contents)

    def _is_users(self, package: str) -> bool:
        """Tell the function's own package, and code that is not installed, from libraries."""
        if package in sys.stdlib_module_names or package == "weightsmith":
            return False
        installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib"))
        return package == self._home or not any(map(_locate(package).is_relative_to, installed))

    def _describe_package(self, package: str) -> object:
        """Give the source of a package of the user's, once. A library's is left out."""
        if not package or package in self._described or not self._is_users(package):
            return None
        self._described.add(package)
        path = _locate(package)
        files = sorted(path.parent.rglob("*.py")) if path.name == "__init__.py" else [path]
        return [file.read_bytes() for file in files]


def _find_package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _locate(package: str) -> Path:
    """Find a package's first file. Code that has none, as in a notebook, gets a path that cannot be read."""
    if package in sys.modules:
        return Path(getattr(sys.modules[package], "__file__", None) or "")
    spec = importlib.util.find_spec(package) if package else None
    return Path((spec and spec.origin) or "")


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _list_names(inner) if isinstance(inner, CodeType) else ()
