"""Plain Gymnasium environments, stepped one after another."""

import contextlib
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from zlib import crc32

import numpy as np

from canter.core.errors import EnvError, brief
from canter.core.records import Arrays, Chunk, Episode, State
from canter.envs import atari, snapshots
from canter.envs.frame_stack import BadFrame
from canter.envs.interface import (
    MONITORS,
    check_step_error,
    class_names,
    find_method,
    layers,
    unpack_reset,
)
from canter.envs.joint import Joint
from canter.envs.journal import MAX_LOGGED_ACTIONS, Journal, random_state, set_random_state
from canter.envs.partnered import Partnered
from canter.envs.stepping import CURRICULUM, Envs
from canter.envs.values import FLOAT32_MAX, VALUE_ERRORS, read_flag, read_reward, reader

_MAX_TOLD = 100_000


def _core(env: Any) -> Any:
    *_, core = layers(env)
    return getattr(core.inner, "unwrapped", core.inner) if isinstance(core, Joint) else core


class Copies(Envs):
    goes_on = True  # or else a finished episode is followed by no reset

    def __init__(self, envs: Sequence[Any], *, owned: bool) -> None:
        lead = envs[0]
        super().__init__(lead, len(envs), lead.observation_space, lead.action_space)
        self.envs, self._owned = list(envs), owned
        self._refuse_unlike_copies()
        self._read = reader(self.observations)
        # At every step, a loop over one of these is cheaper than a new range or zip.
        self._slot_numbers = tuple(range(self.count))
        self._leaf_numbers = tuple(range(len(self.observations.leaves)))
        self.monitored = all(MONITORS & class_names(env) for env in envs)
        self._mask_methods = [find_method(env, "action_masks") for env in envs]
        self._mask_method = all(self._mask_methods)
        self._infos: list[Any] = [{} for _ in envs]
        self._curricula = [find_method(env, CURRICULUM) for env in envs]
        self.traits = self.traits._replace(
            monitored=self.monitored, has_curriculum=any(self._curricula)
        )
        self._games = [atari.find_game(env) for env in envs]
        self._replayed = not snapshots.is_fully_hooked(lead)
        self._hooked = [snapshots.hooked_layers(env) if self._replayed else [] for env in envs]
        self._journals = [Journal(None, 0, []) for _ in envs]
        self._tick = 0  # steps and resets of the whole batch
        self._told: deque[tuple[int, float, float]] = deque(maxlen=_MAX_TOLD)  # after which tick

    def _refuse_unlike_copies(self) -> None:
        if len({id(_core(env)) for env in self.envs}) < self.count:
            raise EnvError(
                f"The function gave the same {self.name} object twice. With n_envs above 1 it "
                "must make a new environment on every call."
            )
        for slot, env in enumerate(self.envs):
            self.check_like(env, slot)

    def _reset(self, seeds: Sequence[int] | None) -> tuple[Arrays, Sequence[Mapping[str, Any]]]:
        self._tick += 1
        results = [self._begin(slot, seeds and seeds[slot]) for slot in range(self.count)]
        observations, infos = zip(*results)
        return tuple(np.stack(leaves) for leaves in zip(*observations)), infos

    def _begin(self, slot: int, seed: Any = None, same_game: bool = False) -> tuple[Arrays, Any]:
        env = self.envs[slot]
        if not same_game:
            origin = random_state(env, self._games[slot]) if seed is None else seed
            self._journals[slot] = Journal(origin, self._tick, self._wrapper_states(slot, seed))
        journal = self._journals[slot]
        try:
            result = env.reset() if seed is None else env.reset(seed=seed)
        except BadFrame as bad:
            raise self._locate(slot, bad.args[0]) from None
        observation, info = unpack_reset(self.name, result)
        try:
            leaves = tuple([leaf.copy() for leaf in self._read(observation)])
        except VALUE_ERRORS as error:
            raise self._locate(slot, error) from None
        for leaf in leaves:
            journal.digest = crc32(leaf.tobytes(), journal.digest)
        return leaves, info

    def _wrapper_states(self, slot: int, seed: Any) -> list[Any]:
        try:
            return [snapshots.own_state(layer) for layer in self._hooked[slot]]
        except Exception:
            if seed is None:
                raise
            return []  # before its first reset a wrapper may have no state to give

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
            leaves = self._read(observation)
            if not isinstance(reward, float) or not abs(reward := float(reward)) <= FLOAT32_MAX:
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
        self._tick += 1
        for slot in self._slot_numbers:
            leaves, chunk.reward[t, slot], terminated, truncated = self._advance(slot, action)
            info = self._infos[slot]
            if not isinstance(info, dict):
                raise self._locate(slot, EnvError(f"the info {brief(info)}, which is no dict"))
            if self.tally:
                self._count_info(slot, info)
            if terminated or truncated:
                chunk.terminated[t, slot] = terminated
                chunk.truncated[t, slot] = truncated
                chunk.first[row, slot] = True
                for column, leaf in zip(chunk.final, leaves):
                    column[t, slot] = leaf
                self._infos[slot] = dict(info)  # the reset may reuse the dict
                self._keep_final_mask(chunk, t, slot)
                self._end_episode(slot, info, terminated)
                if self.finished and not self.goes_on:
                    continue
                leaves, info = self._begin(slot, None, not truncated and self._lost_life(slot))
            for index in self._leaf_numbers:
                columns[index][row, slot] = leaves[index]
            if masks is not None:
                masks[row, slot] = self._mask(slot, info)
            elif "action_mask" in info:
                self._refuse_late_mask()

    def _lost_life(self, slot: int) -> bool:
        """The reset that follows a lost life is no real one, so the journal must go on."""
        return self._games[slot] is not None and not self._games[slot].ale.game_over()

    def tell(self, progress: float, mean_return: float | None) -> None:
        self._told.append((self._tick, progress, np.nan if mean_return is None else mean_return))
        for method in filter(None, self._curricula):
            method(progress, mean_return)

    def _layers(self) -> Iterable[Any]:
        return [layer for env in self.envs for layer in (*layers(env), _core(env))]

    def cut_short(self, slot: int, reward: float, length: int) -> Episode:
        env = self.envs[slot]
        parts = env.parts(reward) if isinstance(env, Joint | Partnered) else None
        return Episode(slot, reward, length, None, None, parts)

    def set_turn(self, turn: int) -> None:
        for env in self.envs:
            if isinstance(env, Partnered):
                env.turn = turn

    def info(self, slot: int) -> dict[str, Any]:
        return dict(self._infos[slot])

    def _ask_mask(self, slot: int) -> Any:
        return self._mask_methods[slot]()

    def close(self) -> None:
        if self._owned:
            for env in self.envs:
                env.close()

    def get_state(self) -> State:
        return {
            "slots": [self._slot_state(slot) for slot in range(self.count)],
            "totals": [list(self._episodes), list(self._returns), list(self._lengths)],
            "tally": self.tally and self.tally.get_state(),
            "tick": self._tick,
            "told": np.array(self._told).reshape(-1, 3),
        }

    def _slot_state(self, slot: int) -> State:
        """The journal where it may serve, and a snapshot where that may."""
        env, journal, state = self.envs[slot], self._journals[slot], {}
        if snapshots.hooked_layers(env):
            state["snapshot"] = snapshots.snapshot(env)
        whole = journal.origin is not None and len(journal.actions) >= self._tick - journal.tick
        if self._replayed and whole:
            state["journal"] = {
                "origin": journal.origin,
                "wrappers": journal.wrappers,
                "tick": journal.tick,
                "actions": [np.stack(steps)[:, slot] for steps in zip(*journal.actions)],
                "digest": journal.digest,
            }
        return state

    def set_state(self, state: State) -> bool:
        slots = state.get("slots", ())
        if len(slots) != self.count:
            return False
        self._told.clear()
        self._told.extend((int(tick), done, mean) for tick, done, mean in state["told"].tolist())
        self._tick, (episodes, returns, lengths) = state["tick"], state["totals"]
        if not all(map(self._bring_back, range(self.count), slots, returns)):
            return False
        self._episodes, self._returns, self._lengths = list(episodes), list(returns), list(lengths)
        if self.tally and state["tally"]:
            self.tally.set_state(state["tally"])
        return True

    def _bring_back(self, slot: int, saved: State, episode_return: float) -> bool:
        if "journal" in saved:
            # In an episode that went another way, the environment may well refuse the old actions.
            with contextlib.suppress(Exception):
                if self._replay(slot, saved["journal"]) and self._returns[slot] == episode_return:
                    return True
        if "snapshot" not in saved:
            return False
        self._journals[slot].origin = None
        self._retell(slot, deque(self._told), self._tick + 1)
        return snapshots.restore(self.envs[slot], saved["snapshot"])

    def _retell(self, slot: int, told: deque[tuple[int, float, float]], before: int) -> None:
        while told and told[0][0] < before:
            _, progress, mean_return = told.popleft()
            if method := self._curricula[slot]:
                method(progress, None if np.isnan(mean_return) else mean_return)

    def _replay(self, slot: int, saved: State) -> bool:
        origin, tick, told = saved["origin"], saved["tick"], deque(self._told)
        self._retell(slot, told, tick)
        for layer, state in zip(self._hooked[slot][::-1], saved["wrappers"][::-1]):
            snapshots.set_own_state(layer, state)
        if isinstance(origin, dict):
            if not set_random_state(self.envs[slot], self._games[slot], origin):
                return False
            origin = None
        self._begin(slot, origin)
        self._journals[slot].tick, self._returns[slot] = tick, 0.0
        for parts in zip(*saved["actions"]):
            self._retell(slot, told, tick := tick + 1)
            action = tuple(np.broadcast_to(part, (self.count, *part.shape)) for part in parts)
            _, _, terminated, truncated = self._advance(slot, action)
            if truncated or (terminated and not self._lost_life(slot)):
                return False
            if terminated:
                self._begin(slot, None, True)
                self._returns[slot] = 0.0
        self._retell(slot, told, tick + 1)
        return self._journals[slot].digest == saved["digest"]
