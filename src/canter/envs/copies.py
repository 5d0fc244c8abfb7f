"""Plain Gymnasium environments, stepped one after another."""

from collections.abc import Mapping, Sequence
from typing import Any
from zlib import crc32

import numpy as np

from canter.core.errors import EnvError, SpaceError, brief
from canter.core.records import Arrays, Chunk, State
from canter.core.spaces import Layout
from canter.envs.frame_stack import BadFrame
from canter.envs.interface import (
    MONITORS,
    check_step_error,
    class_names,
    find_method,
    layers,
    unpack_reset,
)
from canter.envs.slots import VALUE_ERRORS, Envs
from canter.envs.values import read, read_flag, read_reward

MAX_LOGGED_ACTIONS = 30_000


class _Journal:
    """How a slot's episode began and what was done since: enough to play it again."""

    __slots__ = ("actions", "digest", "origin")

    def __init__(self, origin: int | dict[str, Any] | None) -> None:
        self.origin = origin  # the seed, or np_random's state before the reset
        self.actions: list[Arrays] = []  # whole batches, shared with the other slots
        self.digest = 0  # of the episode's observations


class Copies(Envs):
    def __init__(self, envs: Sequence[Any], *, owned: bool) -> None:
        lead = envs[0]
        super().__init__(lead, len(envs), lead.observation_space, lead.action_space)
        self.envs, self._owned = list(envs), owned
        self._refuse_unlike_copies()
        self.monitored = all(MONITORS & class_names(env) for env in envs)
        self._mask_methods = [find_method(env, "action_masks") for env in envs]
        self._mask_method = all(self._mask_methods)
        self._infos: list[Any] = [{} for _ in envs]
        self._journals = [_Journal(None) for _ in envs]

    def _refuse_unlike_copies(self) -> None:
        if len({id(list(layers(env))[-1]) for env in self.envs}) < self.count:
            raise EnvError(
                f"The function gave the same {self.name} object twice. With n_envs above 1 it "
                "must make a new environment on every call."
            )
        for slot, env in enumerate(self.envs):
            pairs = (self.observations, env.observation_space), (self.actions, env.action_space)
            for layout, space in pairs:
                if not layout.matches(Layout(space, layout.role), exactly=True):
                    raise SpaceError(
                        f"Slot {slot} of {self.name} has the {layout.role} space {brief(space)}, "
                        f"and slot 0 has {brief(layout.space)}. Give every copy the same spaces."
                    )

    def _reset(self, seeds: Sequence[int] | None) -> tuple[Arrays, Sequence[Mapping[str, Any]]]:
        results = [self._begin(slot, seeds and seeds[slot]) for slot in range(self.count)]
        observations, infos = zip(*results)
        return tuple(np.stack(leaves) for leaves in zip(*observations)), infos

    def _begin(self, slot: int, seed: Any = None) -> tuple[Arrays, dict[str, Any]]:
        env = self.envs[slot]
        generator = _bit_generator(env) if seed is None else None
        journal = self._journals[slot] = _Journal(generator.state if generator else seed)
        try:
            result = env.reset() if seed is None else env.reset(seed=seed)
        except BadFrame as bad:
            raise self._locate(slot, bad.args[0]) from None
        observation, info = unpack_reset(self.name, result)
        try:
            leaves = tuple([leaf.copy() for leaf in read(self.observations, observation)])
        except VALUE_ERRORS as error:
            raise self._locate(slot, error) from None
        for leaf in leaves:
            journal.digest = crc32(leaf.tobytes(), journal.digest)
        return leaves, info

    def _advance(self, slot: int, action: Arrays) -> tuple[Arrays, float, Any, Any]:
        """Step one slot. The observation may still be the environment's own array."""
        member = self.actions.member(action, slot)
        self.steps += 1
        try:
            observation, reward, terminated, truncated, info = self.envs[slot].step(member)
        except BadFrame as bad:
            raise self._locate(slot, bad.args[0]) from None
        except ValueError as error:
            check_step_error(self.name, error)
            raise
        try:
            leaves = read(self.observations, observation)
            reward = read_reward(reward)
            if type(terminated) is not bool or type(truncated) is not bool:
                terminated = read_flag(terminated, "terminated")
                truncated = read_flag(truncated, "truncated")
        except VALUE_ERRORS as error:
            raise self._locate(slot, error) from None
        self._infos[slot] = info
        self._returns[slot] += reward
        self._lengths[slot] += 1
        journal = self._journals[slot]
        if len(journal.actions) < MAX_LOGGED_ACTIONS:
            journal.actions.append(action)
        for leaf in leaves:
            journal.digest = crc32(leaf.tobytes(), journal.digest)
        return leaves, reward, terminated, truncated

    def step(self, action: Arrays, chunk: Chunk, t: int) -> None:
        columns, masks = chunk.observation
        row = t + 1
        for slot in range(self.count):
            leaves, chunk.reward[t, slot], terminated, truncated = self._advance(slot, action)
            info = self._infos[slot]
            if not isinstance(info, dict):
                raise self._locate(slot, EnvError(f"the info {brief(info)}, which is no dict"))
            if terminated or truncated:
                chunk.terminated[t, slot] = terminated
                chunk.truncated[t, slot] = truncated
                chunk.first[row, slot] = True
                for column, leaf in zip(chunk.final, leaves):
                    column[t, slot] = leaf
                self._infos[slot] = dict(info)  # the reset may reuse the dict
                self._end_episode(slot, info, terminated)
                leaves, info = self._begin(slot)
            for column, leaf in zip(columns, leaves):
                column[row, slot] = leaf
            if masks is not None:
                masks[row, slot] = self._mask(slot, info)
            elif "action_mask" in info:
                self._refuse_late_mask()

    def identities(self) -> set[int]:
        return {id(layer) for env in self.envs for layer in layers(env)}

    def info(self, slot: int) -> dict[str, Any]:
        return dict(self._infos[slot])

    def _ask_mask(self, slot: int) -> Any:
        return self._mask_methods[slot]()

    def close(self) -> None:
        if self._owned:
            for env in self.envs:
                env.close()

    def get_state(self) -> State:
        slots = []
        for slot, journal in enumerate(self._journals):
            if journal.origin is None or len(journal.actions) < self._lengths[slot]:
                return {}
            actions = [np.stack(steps)[:, slot] for steps in zip(*journal.actions)]
            check = [journal.digest, self._returns[slot]]
            slots.append({"origin": journal.origin, "actions": actions, "check": check})
        return {"slots": slots, "episodes": list(self._episodes)}

    def set_state(self, state: State) -> bool:
        if len(state.get("slots", ())) != self.count:
            return False
        self._episodes = list(state["episodes"])
        return all(self._replay(slot, saved) for slot, saved in enumerate(state["slots"]))

    def _replay(self, slot: int, saved: State) -> bool:
        origin = saved["origin"]
        if isinstance(origin, dict):
            generator = _bit_generator(self.envs[slot])
            if generator is None:
                return False
            generator.state, origin = origin, None
        self._begin(slot, origin)
        self._returns[slot], self._lengths[slot] = 0.0, 0
        for parts in zip(*saved["actions"]):
            action = tuple(np.broadcast_to(part, (self.count, *part.shape)) for part in parts)
            _, _, terminated, truncated = self._advance(slot, action)
            if terminated or truncated:
                return False
        return [self._journals[slot].digest, self._returns[slot]] == list(saved["check"])


def _bit_generator(env: Any) -> Any:
    generator = getattr(getattr(env, "np_random", None), "bit_generator", None)
    return generator if isinstance(generator, np.random.PCG64) else None
