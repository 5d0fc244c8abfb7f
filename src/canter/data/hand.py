"""Minibatches that a replay draws together, and deals to one update after another."""

from typing import Self

import numpy as np

from canter.core.records import (
    LEAD,
    Observation,
    Replayed,
    State,
    Transitions,
    Update,
    as_arrays,
    map_arrays,
)


def _terms(request: Update) -> list:
    return [request.batch_size, request.gamma, request.noise]


def _after_blanks(value: np.ndarray, count: int) -> np.ndarray:
    padded = np.zeros((count + len(value), *value.shape[1:]), value.dtype)
    padded[count:] = value
    return padded


class Hand:
    def __init__(self, batch: Replayed, terms: list, at: int, until: int) -> None:
        """Row `at` is the next to deal. None is dealt once the replay has had `until` steps."""
        self._batch, self._terms, self._at, self._until = batch, terms, at, until

    @classmethod
    def drawn(cls, batch: Replayed, request: Update, added: int, items: int) -> Self:
        """`batch` has the rows of `request.ahead`. Blank ones before them keep the shape fixed."""
        assert request.ahead
        at = request.ahead.start
        padded = map_arrays(lambda x: _after_blanks(x, at), batch) if at else batch
        return cls(padded, _terms(request), at, added + items // LEAD + 1)

    def serves(self, request: Update, added: int) -> bool:
        left = self._at < len(self._batch.numbers)
        return left and added < self._until and _terms(request) == self._terms

    def deal(self) -> Replayed:
        data, weights, noise, numbers, *_ = self._batch
        at, self._at = self._at, self._at + 1
        return Replayed(data, weights, noise, numbers[at : at + 1], None, at)

    def get_state(self) -> State:
        batch = as_arrays(self._batch[:4])
        return {"batch": batch, "terms": self._terms, "at": self._at, "until": self._until}

    @classmethod
    def from_state(cls, state: State) -> Self:
        (seen, action, reward, discount, after), *rest = as_arrays(state["batch"])
        data = Transitions(Observation(*seen), action, reward, discount, Observation(*after))
        size, gamma, noise = state["terms"]
        terms = [size, gamma, tuple(map(tuple, noise))]
        return cls(Replayed(data, *rest), terms, state["at"], state["until"])
