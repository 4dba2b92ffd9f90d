"""Where the tests keep the native code that they build."""

import contextlib
import fcntl

from csrc import build

CACHE = build.ROOT / "build/tests"


@contextlib.contextmanager
def lock():
    """Keeps parallel test processes from building at once."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
