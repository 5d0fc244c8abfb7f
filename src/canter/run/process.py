"""A worker's process, which ends with the run however that ends."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from canter.run.channel import Channel, Packed, new_area

_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_NPROC")
# It reads to the end of a pipe that only the run holds. Being no Python, it acts even when the
# worker is stuck in compiled code; the pause lets a healthy one close its environments.
_GUARD = 'read line; sleep 1; kill -s KILL -- "-$0" 2>/dev/null'


class Process:
    """A fresh interpreter, which does not import the user's script and so needs no guard in it.

    It leads its own session: Ctrl-C reaches only the run, and a kill reaches all that it started.
    """

    def __init__(self, variables: Mapping[str, str] = os.environ, path: Sequence[str] = ()) -> None:
        """`path` has more places to import from."""
        ours, theirs = socket.socketpair()
        area, imports = new_area(), os.pathsep.join(map(str, [*sys.path, *path]))
        own = dict.fromkeys(_ONE_THREAD, "1") | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": imports}
        with theirs:
            shared = theirs.fileno(), area
            self._worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "canter.run.serving", *map(str, shared)],
                env={**variables, **own},
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                start_new_session=True,
            )
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(self._worker.pid)],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self._channel = Channel(ours.detach(), area)
        self.connection = self._channel.connection

    def send(self, message: Packed) -> None:
        with contextlib.suppress(ConnectionError):  # it has died, which `receive` will show
            self._channel.send(message)

    def receive(self) -> Packed | str:
        """Its answer, or how it ended."""
        try:
            return self._channel.receive()
        except (EOFError, OSError):
            return self.fate(wait=1) or "stopped answering"

    def pulse(self) -> tuple[int, float, float]:
        """The slot whose environment it is in, since when, and for how long; or zeros."""
        slot, since = self._channel.pulse[:2]
        return int(slot), since, time.monotonic() - since if since else 0.0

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

    def hang_up(self) -> None:
        """It then closes its environments, and exits."""
        self.connection.close()

    def end(self, grace: float = 0) -> None:
        self.hang_up()
        self.fate(grace)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._worker.pid, signal.SIGKILL)
        self._guard.kill()
        self._guard.communicate()
        self._worker.wait()
        self._channel.close()
