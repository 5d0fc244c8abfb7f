"""Options for XLA's CPU compiler. Each is None in a version that does not know it."""

import functools
import os
from typing import Any

import jax

Options = dict[str, Any] | None
_MANY_ROWS = 512
_MUCH_WORK = 2**24  # rows times weights


@functools.cache
def _known(**options: Any) -> Options:
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return options


def for_convolutions() -> Options:
    """The older kernels take about a third of the time, forward and for the weights' gradient."""
    kept = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    return _known(xla_cpu_experimental_ynn_fusion_type=kept)


def cores() -> int:
    """Those that this process may use, and so XLA's threads."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def for_updates(rows: int, weights: int) -> Options:
    """For minibatches of so many rows. Waking a thread costs more than a small operation.

    So with few rows no loop is split among threads, and with little work the operations also run
    in a row, on the same buffers. A large product uses every core in any case.
    """
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if rows < _MANY_ROWS:
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    if cores() == 1 or (rows < _MANY_ROWS and rows * weights < _MUCH_WORK):
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"  # same results
    return _known(**options)
