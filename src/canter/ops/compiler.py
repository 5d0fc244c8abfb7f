"""Options for XLA's CPU compiler. Each is None in a version that does not know it."""

import functools

import jax


@functools.cache
def _known(**options: str) -> dict[str, str] | None:
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return options


def for_convolutions() -> dict[str, str] | None:
    """The older kernels take about a third of the time, forward and for the weights' gradient."""
    kept = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    return _known(xla_cpu_experimental_ynn_fusion_type=kept)


def in_sequence() -> dict[str, str] | None:
    """Small operations cost less in a row, on the same buffers, than dealt out to threads."""
    return _known(xla_cpu_scheduler_type="CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED")
