"""Several policies as one, on the joint spaces of `core/roster.py`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.protocols import Policy
from canter.core.records import Arrays, Noise, Observation, Params
from canter.core.roster import ACTS, BEGINS, Roster, Seats
from canter.nets.inputs import Inputs


class Share(NamedTuple):
    """Where one policy's arrays are among a team's."""

    vectors: slice
    statistics: slice

    def of(self, params: Params) -> Params:
        weights, *others = (params.weights, *params.others)[self.vectors]
        shifts, scales = params.shifts[self.statistics], params.scales[self.statistics]
        return Params(weights, shifts, scales, tuple(others))


class Part(NamedTuple):
    seats: Seats
    policy: Policy
    share: Share
    masks: bool = True
    greedy: bool = False  # it takes no random actions, whatever epsilon is
    keeps_extras: bool = False
    keeps_state: bool = False  # its state before each step follows its extras


class TeamPolicy:
    """State, noise and extras have an axis for the agents after that for the slots.

    Every agent is asked at every step. Only one whose turn it is keeps its new state, and an agent
    that no part plays gets a blank action, since the environment has a script for it.
    """

    def __init__(self, roster: Roster, parts: Sequence[Part]) -> None:
        self._roster, self._parts = roster, parts
        self.noise = tuple(
            Noise(each.kind, (len(part.seats.agents), *each.shape), each.held, by_row=True)
            for part in parts
            for each in part.policy.noise
        )
        dtypes: list[Any] = [np.dtype(np.float32)]
        for kind in roster.kinds:
            dtypes += Inputs(kind.observations, False, False).dtypes
            dtypes += [np.dtype(bool)] * (kind.mask is not None)
        self.input_dtypes = (
            *dtypes,
            *(Inputs(roster.state, False, False).dtypes if roster.state else ()),
        )

    def initial_state(self, slots: int) -> Arrays:
        return tuple(
            array.reshape(slots, -1, *array.shape[1:])
            for part in self._parts
            for array in part.policy.initial_state(slots * len(part.seats.agents))
        )

    def act(
        self, params: Params, state: Arrays, observation: Observation, first: Array, noise: Arrays
    ) -> tuple[Arrays, Arrays, Arrays]:
        states, noises, slots = iter(state), iter(noise), len(first)
        actions: dict[Any, Arrays] = {}  # by agent, or for all of a kind at once
        after: list[Array] = []
        extras: list[Array] = []
        for part in self._parts:
            seats, policy = part.seats, part.policy
            before = tuple(_merged(next(states)) for _ in policy.initial_state(1))
            drawn = tuple(_merged(next(noises)) for _ in policy.noise)
            if part.greedy:
                drawn = tuple(x * (y.kind != "epsilon") for x, y in zip(drawn, policy.noise))
            seen, acts, begins = _own(part, observation.leaves)
            found, moved, own = policy.act(part.share.of(params), before, seen, begins, drawn)
            moved = tuple(
                jnp.where(acts.reshape(-1, *[1] * (x.ndim - 1)), x, y)
                for x, y in zip(moved, before)
            )
            own = (*own, *(before if part.keeps_state else ())) if part.keeps_extras else ()
            found = tuple(_apart(x, slots) for x in found)
            after += [_apart(x, slots) for x in moved]
            extras += [_apart(x, slots) for x in own]
            if seats.agents == seats.kind.agents:
                actions[seats.kind] = found
            else:
                actions |= {
                    x: tuple(y[:, i : i + 1] for y in found) for i, x in enumerate(seats.agents)
                }
        return self._joined(actions, slots), tuple(after), tuple(extras)

    def _joined(self, actions: dict[Any, Arrays], slots: int) -> Arrays:
        leaves: list[Array] = []
        for kind in self._roster.kinds:
            blank = tuple(
                jnp.zeros((slots, 1, *leaf.shape), jnp.float32 if leaf.is_box else jnp.int32)
                for leaf in kind.actions.leaves
            )
            each = zip(*(actions.get(agent, blank) for agent in kind.agents))
            leaves += actions.get(kind) or [jnp.concatenate(parts, 1) for parts in each]
        return tuple(leaves)


def _merged(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])


def _apart(array: Array, slots: int) -> Array:
    return array.reshape(slots, -1, *array.shape[1:])


def _own(part: Part, leaves: Arrays) -> tuple[Observation, Array, Array]:
    """The agents' observations, whose turn it is and who begins: a row for each slot and agent."""
    kind, places = part.seats.kind, part.seats.places

    def rows(array: Array, start: int = 0) -> Array:
        if places == list(range(places[0], places[-1] + 1)):
            return _merged(array[:, start + places[0] : start + places[-1] + 1])
        return _merged(jnp.concatenate([array[:, start + i : start + i + 1] for i in places], 1))

    mask = rows(leaves[kind.mask]) if kind.mask is not None and part.masks else None
    status = rows(leaves[0], kind.row)
    seen = Observation(tuple(map(rows, leaves[kind.leaves])), mask)
    return seen, status[:, ACTS] > 0, status[:, BEGINS] > 0
