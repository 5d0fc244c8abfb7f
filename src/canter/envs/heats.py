"""One episode in each of several copies, side by side, with as little work a step as can be.

Such an episode is whole or is played again, so it keeps no journal.
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.core.records import Arrays, Episode
from canter.envs.copies import Copies
from canter.envs.frame_stack import BadFrame
from canter.envs.interface import check_step_error
from canter.envs.values import FLOAT32_MAX, VALUE_ERRORS, all_true, read, read_flag, read_reward


class Heat:
    def __init__(self, envs: Copies, seeds: Sequence[int], cap: int) -> None:
        """The slots beyond those that `seeds` is for stay idle."""
        self._envs, self._cap, self._pulse = envs, cap, getattr(envs, "pulse", None)
        chunk = envs.start([*seeds, *[seeds[0]] * (envs.count - len(seeds))])
        self.inputs = [column[0] for column in chunk.inputs()]  # which each step overwrites
        self.leaves = self.inputs[: len(envs.observations.leaves)]
        self.live, self.steps, envs.finished = list(range(len(seeds))), 0, []
        self.rewards, self.terminated = [0.0] * envs.count, [False] * envs.count
        self.episodes: dict[int, Episode] = {}
        self._returns = [0.0] * envs.count

    def step(self, action: Arrays) -> None:
        envs, pulse, live, column = self._envs, self._pulse, self.live, self.leaves[0]
        plain, shape, dtype = envs.observations.is_plain, column.shape[1:], column.dtype
        plain = plain and envs.observations.leaves[0].is_box
        lone = (
            envs.actions.is_plain and not envs.actions.leaves[0].is_numbers and action[0].ndim == 1
        )
        members = list(action[0]) if lone else {i: envs.actions.member(action, i) for i in live}
        copies, rewards, returns, more = (
            envs.envs,
            self.rewards,
            self._returns,
            envs.masked or envs.tally,
        )
        self.steps, envs.steps, self.live = self.steps + 1, envs.steps + len(live), []
        goes_on, last = self.live.append, self.steps >= self._cap
        for slot in live:
            if pulse is not None:
                pulse[0], pulse[1] = envs.first_slot + slot, time.monotonic()
            try:
                seen, reward, terminated, truncated, info = copies[slot].step(members[slot])
            except BadFrame as bad:
                raise envs._locate(slot, bad.args[0]) from None
            except ValueError as error:
                check_step_error(envs.name, error)
                raise
            try:
                if (
                    plain
                    and type(seen) is np.ndarray
                    and seen.shape == shape
                    and seen.dtype == dtype
                ):
                    column[slot] = seen
                else:
                    for leaf, values in zip(self.leaves, read(envs.observations, seen)):
                        leaf[slot] = values
                if type(reward) is not float or not -FLOAT32_MAX <= reward <= FLOAT32_MAX:
                    reward = read_reward(reward)
                if terminated is not False or truncated is not False:
                    terminated = read_flag(terminated, "terminated")
                    truncated = read_flag(truncated, "truncated")
            except VALUE_ERRORS as error:
                raise envs._locate(slot, error) from None
            rewards[slot] = reward
            returns[slot] += reward
            if more and envs.tally:
                envs._count_info(slot, info)
            if (terminated or truncated or last) and self._ends(slot, info, terminated, last):
                continue
            goes_on(slot)
            if more and envs.masked:
                self.inputs[-2][slot] = envs._mask(slot, info)
        if pulse is not None:
            pulse[1] = 0
        self.inputs[-1].fill(False)
        if plain and dtype.kind == "f" and not all_true(np.isfinite(column)):
            self._name_the_fault(column)

    def _ends(self, slot: int, info: Any, terminated: bool, last: bool) -> bool:
        """An Atari game goes on after a lost life, since its score is that of the whole game."""
        envs = self._envs
        if terminated and not last and envs._lost_life(slot):
            for leaf, values in zip(self.leaves, envs._begin(slot, None, True)[0]):
                leaf[slot] = values
            return False
        envs._returns[slot], envs._lengths[slot] = self._returns[slot], self.steps
        envs._end_episode(slot, info, False)
        self.episodes[slot], self.terminated[slot] = envs.finished.pop(), terminated
        return True

    def _name_the_fault(self, column: np.ndarray) -> None:
        for slot, row in enumerate(column):
            try:
                read(self._envs.observations, row)
            except VALUE_ERRORS as error:
                raise self._envs._locate(slot, error) from None
