"""What acts in the policy's place while a replay first fills."""

from collections.abc import Callable, Sequence

import numpy as np

from canter.core.records import Arrays, Chunk
from canter.core.spaces import Layout
from canter.envs.actions import action_decoder

Script = Callable[[Chunk, int, Sequence[np.random.Generator]], Arrays]
"""Members of the action space for row t of the chunk. Each slot has its own generator."""


def at_random(actions: Layout) -> Script:
    """Uniform over bounded Boxes, or over the legal choices of a Discrete."""
    decode = action_decoder(actions)

    def script(chunk: Chunk, t: int, generators: Sequence[np.random.Generator]) -> Arrays:
        mask, drawn = chunk.observation.mask, []
        for leaf in actions.leaves:
            shape = leaf.shape if leaf.is_box else int(leaf.counts)
            chances = np.array([1 - generator.random(shape) for generator in generators])
            if leaf.is_box:
                margin = 0.0 if leaf.is_float else 0.5  # so that rounding favours no value
                drawn.append((leaf.low - margin) * chances + (leaf.high + margin) * (1 - chances))
            else:
                drawn.append((chances if mask is None else chances * mask[t]).argmax(1))
        return decode(tuple(drawn))

    return script
