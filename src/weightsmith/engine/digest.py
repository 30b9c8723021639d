"""A digest of what a plan will write, which is the same in every process that makes the same plan."""

import pickle
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from fractions import Fraction

import numpy as np
import xxhash

from weightsmith.engine.code_digest import digest_code
from weightsmith.storage.source import Source
from weightsmith.tensors.sums import ChainedSum
from weightsmith.tensors.user_functions import UserFunction

_PLAIN = (str, int, float, type(None), slice, Fraction, Enum, np.dtype, np.generic)


def digest(value: object) -> str:
    """Hash a value by its contents. A pickle also depends on which equal objects are shared, and on what is cached."""
    known: dict[int, str] = {}

    def describe(value: object) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, tuple | list):
            return f"({','.join(map(describe, value))})"
        if isinstance(value, Mapping):
            return describe(list(value.items()))
        if isinstance(value, set | frozenset):
            return describe(sorted(map(describe, value)))
        if isinstance(value, bytes):
            return xxhash.xxh3_128_hexdigest(value)
        if isinstance(value, np.ndarray):
            return describe((value.dtype, value.shape, value.tobytes()))
        if isinstance(value, ChainedSum):
            return describe(value.flat)
        if not is_dataclass(value) or isinstance(value, type):
            return describe(pickle.dumps(value))
        if id(value) not in known:
            if isinstance(value, Source):
                known[id(value)] = value.identity
            elif isinstance(value, UserFunction):
                known[id(value)] = digest_code(value.function)
            else:
                contents = describe([getattr(value, field.name) for field in fields(value)])
                known[id(value)] = describe(f"{type(value).__qualname__}{contents}".encode())
        return known[id(value)]

    return describe(describe(value).encode())
