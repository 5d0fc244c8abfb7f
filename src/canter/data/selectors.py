"""Which items of a replay go into a batch. Items are numbered in the order of their arrival."""

from typing import Any

import numpy as np

from canter.core.records import State

_FAN = 32
_TOP = 1024
_RUNNING_SUM = np.triu(np.ones((_FAN, _FAN)))


def importance(priorities: np.ndarray, beta: float) -> np.ndarray:
    """(N P(i))^-beta over the largest in each minibatch, in which N and the total cancel."""
    return ((np.minimum.reduce(priorities, 1, keepdims=True) / priorities) ** beta).astype(
        np.float32
    )


class Uniform:
    """Every live item is as likely. The others derive from this, and share its interface."""

    name = "uniform"

    def add(self, low: int, high: int, errors: np.ndarray | None = None) -> None:
        """Items `low` up to `high` are new. `errors` are an actor's own first estimates."""

    def expect(self, count: int) -> None:
        """So many more of the items that come next are to be as if they had come now."""

    def drop(self, low: int, high: int) -> None:
        """These items have been overwritten."""

    def choose(
        self,
        generator: np.random.Generator,
        low: int,
        high: int,
        shape: tuple[int, int],
        beta: float,
    ) -> tuple[np.ndarray, Any]:
        """[minibatch, row] numbers from `low` up to `high`, and importance weights or None."""
        # `integers` costs several times as much, and 53 bits leave no bias that could matter.
        return (generator.random(shape) * (high - low)).astype(np.int64) + low, None

    def mass(self, count: int) -> float:
        """The weight of `count` live items against those of another replay."""
        return count

    def priorities(self, numbers: np.ndarray) -> np.ndarray | None:
        return None

    def note(self, errors: np.ndarray) -> np.ndarray | None:
        """The learner has seen these errors."""

    def feedback(self, numbers: np.ndarray, errors: np.ndarray) -> None:
        """The learner's latest errors for these live items."""

    def get_state(self) -> State:
        return {}

    def set_state(self, state: State) -> None:
        pass


class MixIn(Uniform):
    """A share of each minibatch is replayed, and the rest is the newest items."""

    name = "mix-in"

    def __init__(self, replayed: float) -> None:
        self._replayed = replayed

    def choose(
        self,
        generator: np.random.Generator,
        low: int,
        high: int,
        shape: tuple[int, int],
        beta: float,
    ) -> tuple[np.ndarray, Any]:
        numbers, _ = super().choose(generator, low, high, shape, beta)
        fresh = shape[1] - round(self._replayed * shape[1])
        numbers[:, :fresh] = high - 1 - np.arange(fresh) % (high - low)
        return generator.permuted(numbers, axis=1), None  # hindsight relabels by position


class SumTree:
    """Draws places in proportion to their values.

    Each node has 32 children, so a million values need two steps below the top level. NumPy's
    cost is in the number of calls, and a binary tree would make ten times as many.
    """

    def __init__(self, size: int) -> None:
        depth = 0
        while size > _TOP * _FAN**depth:
            depth += 1
        top = -(-size // _FAN**depth)
        self._levels = [np.zeros(top * _FAN**level) for level in range(depth + 1)]
        self._families = [level.reshape(-1, _FAN) for level in self._levels[1:]]
        self.values = self._levels[-1]
        self._changed: list[np.ndarray] = []

    def set(self, places: np.ndarray, values: Any) -> None:
        self.values[places] = values
        self._changed.append(places)
        if len(self._changed) > 1000:
            self._settle()

    def _settle(self) -> None:
        """Sum the changed families afresh, so that rounding errors never pile up."""
        places, self._changed = np.concatenate(self._changed), []
        for parents, families in zip(self._levels[-2::-1], self._families[::-1]):
            places = places // _FAN
            parents[places] = np.add.reduce(families.take(places, 0), 1)

    def total(self) -> float:
        if self._changed:
            self._settle()
        return float(self._levels[0].sum())

    def draw(self, generator: np.random.Generator, count: int) -> np.ndarray:
        if self._changed:
            self._settle()
        chances = generator.random((len(self._levels), count))
        running = self._levels[0].cumsum()
        places = running.searchsorted(chances[0] * running[-1], "right")
        for families, chance in zip(self._families, chances[1:]):
            running = families.take(places, 0).dot(_RUNNING_SUM)
            places = places * _FAN + (running > (chance * running[:, -1])[:, None]).argmax(1)
        return places


class Prioritised(Uniform):
    """P(i) is proportional to (|error_i| + eps)^alpha (Schaul et al. 2016)."""

    name = "prioritised"

    def __init__(self, size: int, alpha: float, eps: float) -> None:
        self._tree, self._size = SumTree(size), size
        self._alpha, self._eps = alpha, eps
        self._highest = 1.0
        self._promised: list[float] = []  # the priorities of the items that are expected

    def expect(self, count: int) -> None:
        self._promised += [self._highest] * count

    def add(self, low: int, high: int, errors: np.ndarray | None = None) -> None:
        if errors is None:
            values = np.full(high - low, self._highest)
            values[: len(self._promised)], self._promised = self._promised[: high - low], []
            self._tree.set(np.arange(low, high) % self._size, values)
        else:
            self.feedback(np.arange(low, high), errors)

    def drop(self, low: int, high: int) -> None:
        self._tree.set(np.arange(low, high) % self._size, 0.0)

    def choose(
        self,
        generator: np.random.Generator,
        low: int,
        high: int,
        shape: tuple[int, int],
        beta: float,
    ) -> tuple[np.ndarray, Any]:
        places = self._tree.draw(generator, shape[0] * shape[1]).reshape(shape)
        return (places - low) % self._size + low, importance(self._tree.values.take(places), beta)

    def mass(self, count: int) -> float:
        return self._tree.total()

    def priorities(self, numbers: np.ndarray) -> np.ndarray:
        return self._tree.values.take(numbers % self._size)

    def note(self, errors: np.ndarray) -> np.ndarray:
        """Returns their priorities."""
        values = (np.abs(errors, dtype=np.float64) + self._eps) ** self._alpha
        self._highest = float(np.maximum.reduce(values, initial=self._highest))
        return values

    def feedback(self, numbers: np.ndarray, errors: np.ndarray) -> None:
        self._tree.set(numbers % self._size, self.note(errors))

    def get_state(self) -> State:
        places = np.flatnonzero(self._tree.values)
        return {"places": places, "values": self._tree.values[places], "highest": self._highest}

    def set_state(self, state: State) -> None:
        self._tree, self._highest = SumTree(self._size), state["highest"]
        self._tree.set(state["places"], state["values"])
