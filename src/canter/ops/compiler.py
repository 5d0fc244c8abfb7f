"""Options for XLA's CPU compiler. Each is None in a version that does not know it."""

import functools
import os
from typing import Any

import jax

Options = dict[str, Any] | None
_WORTH_THREADS = 2**25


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


def for_updates(size: int) -> Options:
    """Small operations cost less in a row, on the same buffers, than dealt out to threads.

    `size` is a minibatch's rows times the weights. The order changes no result, so it can depend on
    the cores. The width of vectors changes the rounding, so it must not.
    """
    in_a_row = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    if size < _WORTH_THREADS:
        return _known(**in_a_row, xla_cpu_prefer_vector_width=512)
    return _known(**in_a_row) if cores() == 1 else None
