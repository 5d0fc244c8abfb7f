"""How much memory a run may still take."""

import contextlib
from pathlib import Path

import psutil

from canter.core.errors import ReplayMemoryError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes() -> int:
    room = psutil.virtual_memory().available
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such limit, or "max"
            room = min(room, int(Path(file).read_text()) - psutil.Process().memory_info().rss)
    return room


def check_replay_fits(needed: int, buffer_size: int) -> None:
    if needed > (room := available_bytes()):
        raise ReplayMemoryError(
            f"A replay of buffer_size={buffer_size:,} needs {needed / 1e9:,.1f} GB, and "
            f"{room / 1e9:,.1f} GB of memory is free. At most {buffer_size * room // needed:,} "
            "steps fit: lower buffer_size. If you stack frames, use frame_stack, which keeps "
            "each frame once."
        )
