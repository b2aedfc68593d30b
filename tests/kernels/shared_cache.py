"""A Triton cache for test processes that run side by side, which would otherwise all compile the same kernels."""

import fcntl
import os
import time
import weakref

from triton.runtime.cache import FileCacheManager

_PATIENCE_S = 60  # a compilation that failed keeps its lock for as long as its traceback lives


class SharedCache(FileCacheManager):
    """A miss waits for any process that is compiling the entry, and then looks again.

    Triton makes a manager for each compilation and drops it afterwards, which releases the lock.
    """

    _is_locked = False

    def get_group(self, filename):
        return super().get_group(filename) or self._retry_locked(super().get_group, filename)

    def get_file(self, filename):
        return super().get_file(filename) or self._retry_locked(super().get_file, filename)

    def _retry_locked(self, get, filename):
        if self.lock_path and not self._is_locked:
            self._is_locked, deadline = True, time.monotonic() + _PATIENCE_S
            lock = os.open(self.lock_path, os.O_CREAT | os.O_RDWR)
            weakref.finalize(self, os.close, lock)
            while not _try_lock(lock) and time.monotonic() < deadline:
                time.sleep(0.02)
        return get(filename)


def _try_lock(descriptor):
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
