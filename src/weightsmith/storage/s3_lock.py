"""A lock on a prefix in S3, which a killed holder loses after a minute.

Each contender writes an object of its own and then lists them all, so of two at once at least one sees the other.
That takes no conditional writes, which some stores lack. The holder rewrites its object to show that it is alive.
"""

import itertools
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from threading import Event, Thread

from weightsmith.errors import WeightsmithError
from weightsmith.notices import notify
from weightsmith.storage import s3

RENEWAL, EXPIRY, POLL = 10.0, 60.0, 1.0  # seconds


class BucketLock:
    def __init__(self, url: str) -> None:
        self._url, self._name = url, uuid.uuid4().hex
        self._object = f"{url}/{self._name}"

    @contextmanager
    def hold(self, refusal: WeightsmithError) -> Iterator[None]:
        """Hold the lock for the length of the block, or raise `refusal` if a live run holds it."""
        if not self._wait_until_free():
            raise refusal
        released = Event()
        renewer = Thread(target=self._renew, args=[released], name="weightsmith-lock", daemon=True)
        renewer.start()
        try:
            s3.call("put_object", self._object, Body=b"0")
            if not self.is_held():
                raise refusal
            yield
        finally:
            released.set()
            renewer.join()
            with suppress(WeightsmithError):  # then it expires
                s3.call("delete_object", self._object)

    def is_held(self) -> bool:
        return s3.list_objects(self._url).keys() == {self._name}

    def is_held_by_another(self) -> bool:
        holders = s3.list_objects(self._url)
        return bool(holders) and self._name not in holders

    def _wait_until_free(self) -> bool:
        """Wait until each other holder has left or expired, and return False as soon as one shows life."""
        for name, listed in s3.list_objects(self._url).items():
            for turn in itertools.count():
                if not (head := s3.head_object(f"{self._url}/{name}")):
                    break
                if head["ETag"] != listed["ETag"]:
                    return False
                now = parsedate_to_datetime(head["ResponseMetadata"]["HTTPHeaders"]["date"])  # the store's clock
                if (age := (now - head["LastModified"]).total_seconds()) >= EXPIRY or turn * POLL >= EXPIRY:
                    s3.call("delete_object", f"{self._url}/{name}")
                    break
                if not turn:
                    notify(
                        f"another run was writing there {age:.0f} s ago; waiting up to {EXPIRY:.0f} s for a sign of it"
                    )
                time.sleep(POLL)
        return True

    def _renew(self, released: Event) -> None:
        for count in itertools.count(1):
            if released.wait(RENEWAL):
                return
            with suppress(WeightsmithError):
                if s3.head_object(self._object):  # or else it expired, and is another run's now
                    s3.call("put_object", self._object, released, Body=str(count).encode())
