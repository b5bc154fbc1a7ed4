"""The one way in which a test waits."""

import time
import traceback


def wait_for(read, what=None, timeout_s=60, *, until=bool):
    """Calls `read` until its value passes `until`, and returns that value.

    `what` names what is waited for. It may be a function, which is called on failure.
    """
    __tracebackhide__ = True
    deadline_s = time.monotonic() + timeout_s
    while True:
        # Taken before the reading, so that a slow one does not use up the last try.
        began_s = time.monotonic()
        if until(found := read()):
            return found
        if began_s >= deadline_s:
            named = what() if callable(what) else what or traceback.extract_stack(limit=2)[0].line
            raise AssertionError(f"waited {timeout_s} s for {named}\nlast found: {found!r}")
        # A reading that starts a program must leave the cores to what it waits for.
        time.sleep(min(max(time.monotonic() - began_s, 0.05), 1))
