"""How JAX is set up for training, and where it runs."""

import ctypes
import functools
import os
import platform
from pathlib import Path
from typing import Any

import jax

from canter.core.errors import SettingError, brief, suggestion


@functools.cache
def configure() -> None:
    """Set the process-wide options once, except those that the user has set."""
    _keep_freed_memory()
    if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        # Every result is needed at once, so handing a call to another thread only adds latency.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.config.values["jax_compilation_cache_dir"] is None and (folder := _cache_folder()):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _keep_freed_memory() -> None:
    """Each update frees and takes megabytes, which glibc would hand back and fault in again."""
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        trim_threshold, mmap_threshold, mallopt = -1, -3, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**29)
        if not mallopt(mmap_threshold, 2**28):  # an older glibc allows no more than this:
            mallopt(mmap_threshold, 2**25)


def _cache_folder() -> Path | None:
    named = os.environ.get("CANTER_CACHE_DIR")
    if named == "":
        return None
    try:
        root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(named).expanduser() if named else Path(root, "canter")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # no home to write in: compile each time
        return None
    return folder if os.access(folder, os.W_OK) else None


def check_device(name: str, value: Any) -> str:
    kind, colon, index = str(value).partition(":")
    kinds = ("auto", "cpu", "cuda", "gpu")
    if kind not in kinds or (colon and (kind == "auto" or not index.isdecimal())):
        raise SettingError(f"Unknown {name} {brief(value)}. {suggestion(kind, kinds)}")
    return str(value)


def find_devices(name: str, count: int | None = 1) -> list[Any]:
    """So many from the named one on. None is all of its kind, unless the name has a number."""
    kind, _, index = name.partition(":")
    try:
        found = jax.local_devices(backend=None if kind == "auto" else kind)[int(index or 0) :]
        first = found[0]
    except (RuntimeError, IndexError):
        raise SettingError(
            f"JAX finds no device {name!r}. Use device='cpu', or for an NVIDIA GPU install its "
            'build: pip install "jax[cuda13]"'
        ) from None
    if count and count > len(found):
        raise SettingError(f"n_devices={count}, and from {first} on JAX has {len(found)}.")
    return found[: count or (1 if index else None)]


def device_name(device: Any) -> str:
    kind = "cuda" if device.platform == "gpu" else device.platform
    return f"{kind}:{device.id}" if device.id else kind
