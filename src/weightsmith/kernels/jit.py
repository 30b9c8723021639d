"""How kernels are compiled and cached. The cache only saves time, so none of its failures stops a run."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first use, cache on disk where that is possible, and run without the GIL."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(Exception):  # no folder can be written, or Numba's private interface has changed
        compiled._cache = _define_cache()(function)
    return cast(Function, compiled)


@cache
def _define_cache() -> Any:
    from numba.core.caching import FunctionCache
    from numba.core.runtime import rtsys

    class QuickCache(FunctionCache):  # type: ignore[misc]
        """Numba's own sets up the whole compiler, and imports SciPy, before it loads finished machine code.

        That is a third of a small run's time and memory. The code needs only Numba's runtime.
        """

        def load_overload(self, signature: Any, context: Any) -> Any:
            with suppress(Exception):
                rtsys.initialize(context)
                return self._load_overload(signature, context)
            with suppress(Exception):
                self.flush()  # a damaged index would keep the kernel from being saved again
            return None

        def save_overload(self, *arguments: Any) -> None:
            with suppress(Exception):
                super().save_overload(*arguments)

    return QuickCache
