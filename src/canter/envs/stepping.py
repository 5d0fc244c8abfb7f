"""`Envs`: a batch of environment slots with one meaning of reset and episode end."""

import abc
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from canter.core.errors import (
    CanterError,
    EnvError,
    SettingError,
    SpaceError,
)
from canter.core.records import PARTS, Arrays, Chunk, Episode, Observation, State
from canter.envs.frame_stack import find_stacking
from canter.envs.interface import (
    MONITORS,
    all_layers,
    class_names,
    constants,
    find_method,
    layers,
    name_of,
    time_limit,
)
from canter.envs.masks import MaskReader
from canter.envs.slots import Slots, Traits
from canter.envs.statistics import adopt_statistics, all_statistics
from canter.envs.tally import Tally

CURRICULUM = "set_training_progress"


class Envs(Slots):
    """Steps its slots and writes checked copies of what they return into a chunk.

    After step t, row t + 1 holds the observation to act on. Where an episode ended, its true
    last observation is in row t of `final`.
    """

    def __init__(self, env: Any, count: int, observation_space: Any, action_space: Any) -> None:
        self.env = env  # the vector environment, or the first of the copies
        classes = class_names(env)
        self.monitored = bool(MONITORS & classes)
        about = classes, find_stacking(env), constants(env), time_limit(env), self.monitored
        traits = Traits(name_of(env), observation_space, action_space, *about)
        roster = next((x.roster for x in layers(env) if type(x).__name__ == "Joint"), None)
        super().__init__(traits._replace(roster=roster), count)
        self.masks = MaskReader(self.actions)
        self.first_slot, self.all_slots = 0, count  # its number among the run's, and how many
        self.tally: Tally | None = None
        self._mask_method = False
        self._episodes = [0] * count
        self._returns = [0.0] * count
        self._lengths = [0] * count

    @abc.abstractmethod
    def _reset(self, seeds: Sequence[int] | None) -> tuple[Arrays, Sequence[Mapping[str, Any]]]:
        """Reset every slot. Returns the observations' leaves, [B, ...], and the infos."""

    @abc.abstractmethod
    def step(self, action: Arrays, chunk: Chunk, t: int) -> None:
        """Step every slot with its row of `action`, which holds members of the action space."""

    @abc.abstractmethod
    def _ask_mask(self, slot: int) -> Any:
        """What the slot's `action_masks()` returns."""

    def cut_short(self, slot: int, reward: float, length: int) -> Episode:
        """The slot's running episode, as far as it has come."""
        return Episode(slot, reward, length, None)

    def set_turn(self, turn: int) -> None:
        """Say whose turn it is, for the episodes that begin from now on: see `Partnered`."""

    def render(self) -> None:
        self.env.render()

    def statistics(self) -> list[Any]:
        return all_statistics(self.env)

    def find_method(self, name: str) -> Any:
        return find_method(self.env, name)

    def identities(self) -> set[int]:
        return set(map(id, self._layers()))

    def _layers(self) -> Iterable[Any]:
        return all_layers(self.env)

    def refresh(self) -> None:
        for pure in {x._pure for x in self._layers() if type(x).__name__ == "AsGymnasium"}:
            pure.refresh()

    def get_state(self) -> State:
        """What brings the running episodes back, or failing that the wrappers' statistics."""
        return {"statistics": self.statistics()}

    def set_state(self, state: State) -> bool:
        """Bring back the running episodes; returns whether that worked exactly."""
        adopt_statistics(self.env, state.get("statistics", []))
        return False

    def start(self, seeds: Sequence[int] | None) -> Chunk:
        """Begin a new episode in every slot. Returns a chunk of one step, ready to fill."""
        self._returns, self._lengths = [0.0] * self.count, [0] * self.count
        self.tally = Tally(self.info_keys, self.count) if self.info_keys else None
        leaves, infos = self._reset(seeds)
        offered = self.masks.size > 0 and (
            self._mask_method or any("action_mask" in info for info in infos)
        )
        offered = offered and not self.traits.roster  # whose masks are in its observations
        if self.use_masking and not offered:
            raise SettingError(
                f"use_masking=True, but {self.name} offers no mask. It needs discrete actions, "
                'and an action_masks() method or info["action_mask"] from reset() and step().'
            )
        self.masked = offered and self.use_masking is not False
        chunk = self.allocate(1)
        chunk.first[0] = True
        for column, leaf in zip(chunk.observation.leaves, leaves):
            column[0] = leaf
        if self.masked:
            for slot, info in enumerate(infos):
                chunk.observation.mask[0, slot] = self._mask(slot, info)
        return chunk

    def allocate(self, steps: int) -> Chunk:
        shape = (steps, self.count)
        mask = np.ones((steps + 1, self.count, self.masks.size), bool) if self.masked else None
        final_mask = () if mask is None or not self.final_masks else (mask[1:].copy(),)
        return Chunk(
            observation=Observation(self.observations.zeros(steps + 1, self.count), mask),
            first=np.zeros((steps + 1, self.count), bool),
            action=self.actions.zeros(*shape),
            reward=np.zeros(shape),
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
            valid=np.ones(shape, bool),
            final=self.observations.zeros(*shape) + final_mask,
        )

    def _mask(self, slot: int, info: Mapping[str, Any]) -> np.ndarray:
        if not self._mask_method and "action_mask" not in info:
            raise self._locate(slot, EnvError('an info without its "action_mask"'))
        mask = self._ask_mask(slot) if self._mask_method else info["action_mask"]
        try:
            return self.masks.read(mask)
        except SpaceError as error:
            raise self._locate(slot, error) from None

    def _keep_final_mask(self, chunk: Chunk, t: int, slot: int, *, reset: bool = False) -> None:
        """A time-out bootstraps from the legal actions. Where unknown, they are the last step's."""
        if self.masked and self.final_masks:
            chunk.final[-1][t, slot] = chunk.observation.mask[t, slot]
            if not chunk.terminated[t, slot] and not (reset and self._mask_method):
                with contextlib.suppress(EnvError, SpaceError):
                    chunk.final[-1][t, slot] = self._mask(slot, self.info(slot))

    def _refuse_late_mask(self) -> None:
        if self.use_masking is None and self.masks.size and not self.traits.roster:
            raise EnvError(
                f'{self.name} gives info["action_mask"] from step() but not from reset(). Return '
                "it from both, or pass use_masking=False to learn without it."
            )

    def _end_episode(self, slot: int, info: Mapping[str, Any], terminated: bool) -> None:
        reward, length = self._returns[slot], self._lengths[slot]
        self._returns[slot], self._lengths[slot] = 0.0, 0
        self._episodes[slot] += 1
        if self.monitored and "episode" not in info and terminated and "lives" in info:
            return  # a life is lost, and the game goes on
        if record := dict(info["episode"]) if self.monitored and "episode" in info else None:
            reward, length = float(record["r"]), int(record["l"])
        success = info.get("is_success")
        success = None if success is None else float(np.mean(success))
        numbers = self.tally.end_episode(slot, info) if self.tally else None
        parts = PARTS in info and {k: reward if x is None else x for k, x in info[PARTS].items()}
        self.finished.append(Episode(slot, reward, length, success, numbers, parts or None, record))

    def _count_info(self, slot: int, info: Mapping[str, Any]) -> None:
        assert self.tally is not None
        try:
            self.tally.add(slot, info)
        except EnvError as error:
            raise self._locate(slot, error) from None

    def _locate(self, slot: int | None, error: CanterError) -> CanterError:
        """Turn the phrase of a failed check into a message that says who and when."""
        who, when = self.name, f"at step {self.steps:,}"
        if slot is not None:
            who = f"Slot {self.first_slot + slot} of {self.name}"
            when += f" (episode {self._episodes[slot] + 1:,})"
        fix = "Fix the environment"
        if isinstance(error, SpaceError):
            fix += " or its declared space"
        return type(error)(f"{who}, {when}, returned {error}. {fix}.")
