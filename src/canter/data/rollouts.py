"""The on-policy store: the newest chunk, dealt into minibatches."""

import numpy as np

from canter.core import seeds
from canter.core.records import Chunk, Rollout, State, Update


class RolloutStore:
    def __init__(self, seed: int) -> None:
        self._generator = seeds.generator(seed, seeds.Stream.SAMPLING)
        self._chunk: Chunk | None = None

    def add(self, chunk: Chunk) -> None:
        self._chunk = chunk

    def clear(self) -> None:
        self._chunk = None

    def sample(self, request: Update) -> Rollout:
        """Hand over the chunk, with an order in which each epoch meets each row once."""
        chunk, self._chunk = self._chunk, None
        assert chunk is not None
        steps, rows = len(chunk.reward), chunk.reward.size
        size = min(request.batch_size or rows, rows)
        if request.sequence_length is None:
            epochs = [self._singles(rows, size) for _ in range(request.epochs)]
        else:
            length = min(request.sequence_length, size, steps)
            epochs = [self._sequences(rows, size, length) for _ in range(request.epochs)]
        return Rollout(chunk, np.concatenate(epochs), request.epochs)

    def _singles(self, rows: int, size: int) -> np.ndarray:
        order = np.arange(rows) if size == rows else self._generator.permutation(rows)
        return _in_groups(order, size)[:, None]

    def _sequences(self, rows: int, size: int, length: int) -> np.ndarray:
        # The cuts move each epoch, so that no dependency is always cut in two. One that runs
        # past a slot's last row goes on in the next slot, where the learner restarts the state.
        shift = 0 if size == rows else self._generator.integers(length)
        sequences = _in_groups(np.roll(np.arange(rows), shift), length)
        return _in_groups(self._generator.permutation(sequences), size // length).swapaxes(1, 2)

    def get_state(self) -> State:
        chunk = None if self._chunk is None else self._chunk.to_state()
        return {"generator": self._generator.bit_generator.state, "chunk": chunk}

    def set_state(self, state: State) -> None:
        self._generator.bit_generator.state = state["generator"]
        self._chunk = state["chunk"] and Chunk.from_state(state["chunk"])


def _in_groups(items: np.ndarray, size: int) -> np.ndarray:
    """Cut the first axis into groups of `size`; -1 fills the last group."""
    padded = np.full((len(items) + -len(items) % size, *items.shape[1:]), -1, np.int32)
    padded[: len(items)] = items
    return padded.reshape(-1, size, *items.shape[1:])
