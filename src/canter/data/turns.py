"""Taking a joint chunk apart into each agent's own steps."""

from typing import Any, NamedTuple

import numpy as np

from canter.core.records import Arrays, Chunk, Observation, State
from canter.core.roster import ACTS, BEGINS, COMPLETES, REWARD, TERMINATED, TRUNCATED, Seats


class Cut(NamedTuple):
    """What one policy's learner takes from a joint chunk."""

    seats: Seats
    masks: bool
    extras: slice  # of the chunk's
    states: int  # how many of the last of those are the state before the step, for an unroll

    def inputs(self, leaves: Arrays, axis: int) -> list[np.ndarray]:
        """The observation's leaves and any mask, with this policy's agents along `axis`."""
        seats, kind = self.seats, self.seats.kind
        own = [leaf.take(seats.places, axis) for leaf in leaves[kind.leaves]]
        for leaf in leaves[seats.roster.state_leaves] if seats.sees_state else ():
            own.append(np.expand_dims(leaf, axis).repeat(len(seats.places), axis))
        masked = self.masks and kind.mask is not None
        return own + [leaves[kind.mask].take(seats.places, axis) > 0 for _ in range(masked)]  # type: ignore[index]

    def observation(self, inputs: Any) -> Observation:
        if self.masks and self.seats.kind.mask is not None:
            return Observation(tuple(inputs[:-1]), inputs[-1])
        return Observation(tuple(inputs))

    def status(self, leaves: Arrays, axis: int) -> np.ndarray:
        return leaves[0].take([self.seats.kind.row + at for at in self.seats.places], axis)

    def actions(self, leaves: Arrays, axis: int) -> list[np.ndarray]:
        return [x.take(self.seats.places, axis) for x in leaves[self.seats.kind.action_leaves]]


def following(chunk: Chunk) -> Arrays:
    """The observation after each step, which at an episode's end is the true last one."""
    ended = chunk.terminated | chunk.truncated
    leaves = tuple(leaf[1:].copy() for leaf in chunk.observation.leaves)
    for leaf, final in zip(leaves, chunk.final):
        leaf[ended] = final[ended]
    return leaves


class Turns:
    """A step runs from an agent's action to its next turn, or its end, and so may span chunks."""

    def __init__(self, cut: Cut) -> None:
        self.cut = cut
        self._open: dict[int, list[np.ndarray]] = {}  # by lane: the step that has no outcome yet

    def split(self, chunk: Chunk, after: Arrays) -> list[tuple[int, Chunk]]:
        """For each column and agent, its lane and the steps that it has completed, in one slot."""
        cut, leaves, found = self.cut, chunk.observation.leaves, []
        before, outcome = cut.status(leaves, 2)[:-1], cut.status(after, 2)
        seen, later = [x[:-1] for x in cut.inputs(leaves, 2)], cut.inputs(after, 2)
        action, agents = cut.actions(chunk.action, 2), len(cut.seats.agents)
        columns = [before[..., BEGINS] > 0, *seen, *action, *chunk.extras[cut.extras]]
        for column, agent in np.ndindex(chunk.reward.shape[1], agents):
            lane = int(column if chunk.slots is None else chunk.slots[column]) * agents + agent
            turns = before[:, column, agent, ACTS].nonzero()[0]
            ends = outcome[:, column, agent, COMPLETES].nonzero()[0]
            steps = [x[turns, column, agent] for x in columns]
            # If a worker has restarted, the step that was open never gets its outcome.
            if (earlier := self._open.pop(lane, None)) and not chunk.first[0, column]:
                steps = list(map(np.concatenate, zip(earlier, steps)))
            if len(steps[0]) > len(ends):
                self._open[lane] = [x[-1:].copy() for x in steps]
            first, *rest = (x[: len(ends), None] for x in steps)
            status, final = (
                outcome[ends, column, agent, None],
                [x[ends, column, agent, None] for x in later],
            )
            found.append((lane, self._chunk(first, rest, len(action), status, final)))
        return found

    def _chunk(
        self, first: Any, rest: list[Any], actions: int, status: Any, final: list[Any]
    ) -> Chunk:
        terminated, truncated = status[..., TERMINATED] > 0, status[..., TRUNCATED] > 0
        count = len(final)
        return Chunk(
            self.cut.observation([np.concatenate([x, y[-1:]]) for x, y in zip(rest, final)]),
            np.concatenate([first, (terminated | truncated)[-1:]]),
            tuple(rest[count : count + actions]),
            status[..., REWARD].astype(np.float64),
            terminated,
            truncated,
            np.ones(first.shape, bool),
            tuple(final),
            tuple(rest[count + actions :]),
        )

    def side_by_side(self, own: list[tuple[int, Chunk]], steps: int, *, cut_off: bool) -> Chunk:
        """One chunk, with filler after each agent's steps.

        With `cut_off`, the step before the filler counts as a time-out, and so bootstraps.
        """

        def filled(arrays: Any, rows: int, blank: Any = 0) -> Any:
            if isinstance(arrays[0], tuple):
                return tuple(filled(each, rows) for each in zip(*arrays))
            table = np.full((rows, len(arrays), *arrays[0].shape[2:]), blank, arrays[0].dtype)
            for column, array in enumerate(arrays):
                table[: len(array), column] = array[:, 0]
            return table

        lanes, chunks = zip(*own)
        observations, first, *columns = list(zip(*chunks))[:9]
        leaves, masks = zip(*observations)
        mask = None if masks[0] is None else filled(masks, steps + 1, True)
        seen = Observation(filled(leaves, steps + 1), mask)
        chunk = Chunk(seen, filled(first, steps + 1), *(filled(x, steps) for x in columns))
        for column, each in enumerate(chunks):
            if cut_off and 0 < len(each.reward) < steps:
                chunk.truncated[len(each.reward) - 1, column] = True
        kept = len(chunk.extras) - self.cut.states
        return chunk._replace(
            final=chunk.final[: len(seen.leaves)],
            extras=chunk.extras[:kept],
            state=tuple(x[0] for x in chunk.extras[kept:]),
            slots=np.array(lanes),
        )

    def interrupt(self) -> None:
        self._open = {}

    def get_state(self) -> State:
        return {"open": [[lane, step] for lane, step in self._open.items()]}

    def set_state(self, state: State) -> None:
        self._open = {lane: list(step) for lane, step in state["open"]}
