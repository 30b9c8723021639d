"""Trying a request again while a server is busy or out of reach."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from threading import Event
from typing import TypeVar

from weightsmith.errors import WeightsmithError
from weightsmith.notices import notify

PAUSES = (0.25, 0.5, 1, 2, 4, 8, 15, 30, 60)  # seconds before each new try
LONGEST_PAUSE = 900
SHORT_PAUSE = 10  # a longer one is announced
TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)

T = TypeVar("T")


class TransientError(Exception):
    """A failure that may pass. `pause` is the seconds that the server asked us to wait."""

    def __init__(self, reason: str, pause: float = 0, *, made_progress: bool = False) -> None:
        super().__init__(reason)
        self.pause, self.made_progress = pause, made_progress


class UnavailableError(WeightsmithError):
    """A server stayed busy or out of reach."""


def retry(request: Callable[[], T], action: str, cancelled: Event | None = None, *, briefly: bool = False) -> T:
    """Call `request` until it raises no `TransientError`. `action` is for messages, as in "reading org/model"."""
    cancelled, failures = cancelled or Event(), 0
    tries, longest = (3, SHORT_PAUSE) if briefly else (len(PAUSES), LONGEST_PAUSE)
    while not cancelled.is_set():
        try:
            return request()
        except TransientError as error:
            if error.made_progress:
                failures = 0
            if failures >= min(tries, len(PAUSES)) or error.pause > longest:
                raise UnavailableError(f"Gave up {action}: {error}. Try again later.") from None
            if (pause := max(PAUSES[failures], error.pause)) > SHORT_PAUSE:
                notify(f"{action} again in {pause:.0f} s: {error}")
        failures += 1
        cancelled.wait(pause)
    raise WeightsmithError(f"Stopped {action}.")


def check_transient(status: int, headers: Mapping[str, str]) -> None:
    """Raise a `TransientError` if an HTTP status is worth another try."""
    if status in TRANSIENT_STATUSES:
        raise TransientError(f"the server answered with status {status}", _read_pause(headers))


def _read_pause(headers: Mapping[str, str]) -> float:
    """Read the seconds to wait from `Retry-After` (seconds or a date), or from `RateLimit: "api";r=0;t=55`."""
    after = headers.get("retry-after", "").strip()
    if after.isdecimal():
        return int(after)
    with suppress(ValueError):
        return parsedate_to_datetime(after).timestamp() - time.time()
    exhausted = re.search(r"r=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    return int(exhausted[1]) + 1 if exhausted else 0  # it counts whole seconds
