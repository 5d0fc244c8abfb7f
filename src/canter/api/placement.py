"""What `device="auto"` picks. A small network acts in NumPy, on the CPU, either way."""

from typing import Any

import jax

from canter.core.spaces import Layout

# Below these, the calls to a GPU are taken to cost more than it saves. They are not measured.
_WORK = 10**7  # multiply-adds of the widest layer, for one minibatch
_COMPILED_COPIES = 256


def gpu_helps(config: Any, observations: Layout, compiled_copies: int) -> bool:
    options = getattr(config, "policy_kwargs", None)
    if options is None or options.features_extractor_class:
        return True  # a world model, or a network of unknown size
    if not config.policy.startswith("Mlp") and any(len(x.shape) == 3 for x in observations.leaves):
        return True
    usual = [256] if hasattr(options, "n_critics") else [64]
    parts = (
        options.net_arch.values()
        if isinstance(options.net_arch, dict)
        else [options.net_arch or usual]
    )
    widths = [width for part in parts for width in part]
    widths += [2 * options.lstm_hidden_size] if getattr(config, "recurrent", False) else []
    rows = getattr(config, "batch_size", None) or getattr(config, "n_steps", 1)
    return max(widths, default=0) ** 2 * rows >= _WORK or compiled_copies >= _COMPILED_COPIES


def choose_device(name: str, config: Any, observations: Layout, compiled_copies: int) -> str:
    """An accelerator stays "auto", which is JAX's default device of whatever kind."""
    stays = name != "auto" or jax.default_backend() == "cpu"
    return name if stays or gpu_helps(config, observations, compiled_copies) else "cpu"
