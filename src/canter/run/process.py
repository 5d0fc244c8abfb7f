"""A worker's process, which ends with the run however that ends."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

from canter.run.channel import Channel, new_area

_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_NPROC")
# It reads to the end of a pipe that only the run holds. Being no Python, it acts even when the
# worker is stuck in compiled code; the pause lets a healthy one close its environments.
_GUARD = 'read line; sleep 1; kill -s KILL -- "-$0" 2>/dev/null'


class Process:
    """A fresh interpreter, which does not import the user's script and so needs no guard in it.

    It leads its own session: Ctrl-C reaches only the run, and a kill reaches all that it started.
    """

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        area = new_area()
        variables = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with theirs:
            shared = theirs.fileno(), area
            self._worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "canter.run.worker", *map(str, shared)],
                env=os.environ | dict.fromkeys(_ONE_THREAD, "1") | variables,
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                start_new_session=True,
            )
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(self._worker.pid)],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self.channel = Channel(ours.detach(), area)

    def fate(self, wait: float = 0) -> str | None:
        """How it ended, or None if it has not."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = self._worker.wait(wait)
            return (
                f"exited with {status}"
                if status >= 0
                else f"died of {signal.Signals(-status).name}"
            )
        return None

    def end(self, grace: float = 0) -> None:
        self.channel.connection.close()
        self.fate(grace)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._worker.pid, signal.SIGKILL)
        self._guard.kill()
        self._guard.communicate()
        self._worker.wait()
        self.channel.close()
