"""The stores of a team. A batch is a dict with one for each policy that can learn."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from canter.core import seeds
from canter.core.errors import ReplayMismatchError
from canter.core.records import Arrays, Chunk, Params, Replayed, State, Update
from canter.data.lockstep import own_items
from canter.data.normaliser import Normaliser
from canter.data.replay import Replay
from canter.data.turns import Turns, following


class Learning(NamedTuple):
    """What a store knows of a policy that learns."""

    turns: Turns
    normaliser: Normaliser | None
    params: Callable[[Params], Params]  # its own, of the team's
    noise: Callable[[int], tuple] | None  # off-policy: the shapes that so many rows need


class TeamNormaliser:
    """Each policy's statistics. The store shows each its own steps."""

    def __init__(self, own: Mapping[str, Normaliser]) -> None:
        self._own = own

    def observe(self, chunk: Chunk, gamma: float) -> None:
        """A joint chunk is no policy's own."""

    def merge(self) -> None:
        for each in self._own.values():
            each.merge()

    def restart(self) -> None:
        for each in self._own.values():
            each.restart()

    @property
    def reward_scale(self) -> dict[str, float | None]:
        return {name: each.reward_scale for name, each in self._own.items()}

    def shifts_and_scales(self) -> tuple[Arrays, Arrays]:
        shifts, scales = zip(*(each.shifts_and_scales() for each in self._own.values()))
        return sum(shifts, ()), sum(scales, ())

    def statistics(self) -> dict[str, np.ndarray]:
        pairs = ((name, each.statistics()) for name, each in self._own.items())
        return {f"{name}/{key}": array for name, own in pairs for key, array in own.items()}

    def set_statistics(self, arrays: dict[str, np.ndarray]) -> None:
        for name, each in self._own.items():
            each.set_statistics({key: arrays[f"{name}/{key}"] for key in each.statistics()})

    def get_state(self) -> State:
        return {name: each.get_state() for name, each in self._own.items()}

    def set_state(self, state: State) -> None:
        for name, each in self._own.items():
            each.set_state(state[name])


class _TeamStore:
    def __init__(
        self, members: Mapping[str, Learning], stores: Mapping[str, Any], gamma: Callable[[], float]
    ) -> None:
        self._members, self._stores, self._gamma = members, stores, gamma
        self.added = 0  # joint steps

    def _split(self, member: Learning, chunk: Chunk, after: Arrays) -> list[tuple[int, Chunk]]:
        own = member.turns.split(chunk, after)
        if member.normaliser:
            steps = member.turns.side_by_side(own, len(chunk.reward), cut_off=False)
            member.normaliser.observe(steps, self._gamma())
        return own

    def bytes_needed(self) -> int:
        return sum(getattr(x, "shards", x).bytes_needed() for x in self._stores.values())

    def ready(self) -> bool:
        return any(store.ready() for store in self._stores.values())

    def interrupt(self) -> None:
        for part in (*self._stores.values(), *(x.turns for x in self._members.values())):
            part.interrupt()

    def get_state(self) -> State:
        turns = {name: member.turns.get_state() for name, member in self._members.items()}
        return {"turns": turns, "stores": {k: x.get_state() for k, x in self._stores.items()}}

    def set_state(self, state: State) -> None:
        """A policy that was frozen when this was saved has none."""
        for name in self._members.keys() & state["turns"].keys():
            self._members[name].turns.set_state(state["turns"][name])
        for name in self._stores.keys() & state["stores"].keys():
            self._stores[name].set_state(state["stores"][name])

    def contents(self) -> State:
        return {"added": self.added, "team": {k: x.contents() for k, x in self._stores.items()}}

    def set_contents(self, contents: State) -> None:
        if not (saved := contents.get("team", {})).keys() >= self._stores.keys():
            raise ReplayMismatchError(
                f"The saved replay is for {list(saved)}, and this one for {list(self._stores)}. "
                "Load it with the policies and the replay_mode that filled it."
            )
        for name, store in self._stores.items():
            store.set_contents(saved[name])
        self.added = contents["added"]


class Independent(_TeamStore):
    """Each policy has a store of its own: for rollouts, or a replay with a lane for each agent."""

    def add(self, chunk: Chunk) -> None:
        after = following(chunk)
        for name, member in self._members.items():
            own, store = self._split(member, chunk, after), self._stores[name]
            if member.noise:
                store.add_lanes({lane: [steps] for lane, steps in own if len(steps.reward)})
            elif any(len(steps.reward) for _, steps in own):
                steps = member.turns.side_by_side(own, len(chunk.reward), cut_off=True)
                store.add(steps._replace(params=member.params(chunk.params), slots=None))
        self.added += chunk.reward.size

    def sample(self, request: Update, ahead: None = None) -> dict[str, Any] | None:
        batches = {}
        for name, store in self._stores.items():
            if store.ready():
                noise, rows = self._members[name].noise, request.batch_size or 0
                batches[name] = store.sample(request._replace(noise=noise(rows) if noise else ()))
        return batches or None

    def sample_ahead(self, request: Update, coming: Any, load: Any) -> None:
        """None: an agent's open step joins a rollout only when that is added."""

    def feedback(self, batch: dict[str, Any], errors: dict[str, np.ndarray]) -> None:
        for name, own in errors.items():
            self._stores[name].feedback(batch[name], own)


class Lockstep(_TeamStore):
    """One replay of joint steps. An item's error is the mean over the agents that were in it."""

    def __init__(
        self,
        members: Mapping[str, Learning],
        replay: Replay,
        gamma: Callable[[], float],
        window: Sequence[Any],
        seed: int,
    ) -> None:
        """`window` is the burn-in, or None for single steps, and the number of rewards."""
        super().__init__(members, {"lockstep": replay}, gamma)
        self._replay, self._window = replay, window
        self._generator = seeds.generator(seed, seeds.Stream.SAMPLING, 0)

    def add(self, chunk: Chunk) -> None:
        for member in self._members.values():
            if member.normaliser:
                self._split(member, chunk, following(chunk))
        self._replay.add(chunk)
        self.added = self._replay.added

    def sample(self, request: Update) -> dict[str, Any] | None:
        joint, batches = self._replay.sample(request._replace(noise=())), {}
        for name, member in self._members.items():
            burn_in, n = self._window
            found = own_items(joint.data, member.turns.cut, burn_in, n, request.gamma)  # type: ignore[arg-type]
            if found and member.noise:
                (data, present), draw = found, self._generator.standard_normal
                weights = present / np.maximum(present.mean(1, keepdims=True), 1e-9)
                if joint.weights is not None:
                    weights *= joint.weights.repeat(len(member.turns.cut.seats.agents), 1)
                shapes = member.noise(present.shape[1])
                noise = tuple(draw((request.block, *shape), np.float32) for shape in shapes)
                # Each policy's errors are cut to the size of its numbers.
                numbers = joint.numbers.repeat(present.shape[1] // joint.numbers.shape[1], 1)
                batches[name] = Replayed(
                    data, np.float32(weights), noise, numbers, (joint, present)
                )
        return batches or None

    def feedback(self, batch: dict[str, Any], errors: dict[str, np.ndarray]) -> None:
        joint = next(iter(batch.values())).origins[0]
        total, count = np.zeros((2, joint.numbers.size))
        for name, own in errors.items():
            present = batch[name].origins[1].ravel()[: own.size].reshape(len(total), -1)
            total += (np.abs(own).reshape(present.shape) * present).sum(1)
            count += present.sum(1)
        self._replay.feedback(joint, total / np.maximum(count, 1))

    def get_state(self) -> State:
        return super().get_state() | {"generator": self._generator.bit_generator.state}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._generator.bit_generator.state = state.get(
            "generator", self._generator.bit_generator.state
        )
