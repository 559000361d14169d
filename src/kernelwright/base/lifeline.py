"""Processes that end with the one that started them, however that ends."""

import fcntl
import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any


class TiedProcess(subprocess.Popen[str]):
    """It leads a group of its own, so that Ctrl-C is its parent's to handle.

    The system kills that group once the parent's end of a pipe is closed. No thread of the child's
    could, while a compiler hangs with Python's lock.
    """

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        theirs, self._lifeline = map(os.fdopen, os.pipe(), ("rb", "wb"))
        with theirs:
            kept = [theirs.fileno()]
            super().__init__(command, text=True, start_new_session=True, pass_fds=kept, **options)
            with suppress(OSError):  # a sandbox may refuse
                fcntl.fcntl(theirs, fcntl.F_SETOWN, -self.pid)
                fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)

    def kill_group(self) -> int:
        """With all that it has started there. Returns its status."""
        if not self._lifeline.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._lifeline.close()
        return self.wait()
