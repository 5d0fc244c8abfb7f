"""A PettingZoo environment, parallel or turn-based, behind the joint spaces of `core/roster.py`."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from canter.core.errors import EnvError, SettingError, SpaceError, brief, suggestion, warn
from canter.core.records import PARTS, Arrays
from canter.core.roster import ACTS, BEGINS, COMPLETES, TERMINATED, Agent, Roster
from canter.core.spaces import Layout
from canter.envs.actions import random_members
from canter.envs.frame_stack import BadFrame, FrameStack
from canter.envs.masks import MaskReader
from canter.envs.stepping import CURRICULUM
from canter.envs.values import VALUE_ERRORS, read, read_flag, read_reward


class Casting(NamedTuple):
    """What the environment needs to know of the policies."""

    mapping: Any = None
    scripts: Mapping[str, Any] = {}  # by policy: "random", or a function of the observation
    opponents: Mapping[Agent, Any] = {}  # the same by agent, which wins
    with_state: bool = False


def has_agents(env: Any) -> bool:
    return hasattr(env, "possible_agents")


def is_script(value: Any) -> bool:
    return value == "random" if isinstance(value, str) else callable(value)


def _hides_turns(env: Any) -> bool:
    if type(env).__name__ == "turn_based_aec_to_parallel_wrapper":
        return True
    wraps = getattr(env, "unwrapped", env) is not env
    return wraps and _hides_turns(getattr(env, "env", None))


class _Frames(gymnasium.Env[Any, Any]):
    """One agent's observations, as something to stack."""

    def __init__(self, space: Any) -> None:
        self.observation_space = space


class Joint(gymnasium.Env[Any, Any]):
    def __init__(self, env: Any, casting: Casting, frames: int | None) -> None:
        self.inner, agents = env, list(env.possible_agents)
        self.metadata, self.render_mode = (
            getattr(env, "metadata", {}),
            getattr(env, "render_mode", None),
        )
        name = self.metadata.get("name") or type(getattr(env, "unwrapped", env)).__name__
        self.spec = EnvSpec(re.sub(r"[^\w.-]", "_", str(name)))
        if not agents or not all(isinstance(agent, str | int) for agent in agents):
            raise EnvError(f"The possible_agents of {name} must be names, not {brief(agents)}.")
        if _hides_turns(env):
            raise EnvError(
                f"{name} is inside turn_based_aec_to_parallel, which drops the actions of all "
                "agents but one, and they would be learnt from as if played. Pass the turn-based "
                "environment itself."
            )
        own = {agent: env.observation_space(agent) for agent in agents}
        self._stacks = {
            x: FrameStack(_Frames(own[x]), frames or 1) for x in agents if (frames or 1) > 1
        }
        own |= {agent: stack.observation_space for agent, stack in self._stacks.items()}
        pairs = {agent: (own[agent], env.action_space(agent)) for agent in agents}
        state = getattr(env, "state_space", None) if casting.with_state else None
        if casting.with_state and state is None:
            raise SettingError(f"central_critic needs {name} to have state() and a state_space.")
        self.roster = roster = Roster(pairs, state, in_turns=hasattr(env, "agent_iter"))
        self.observation_space, self.action_space = roster.observation_space, roster.action_space
        self._leaves = Layout(self.observation_space, "observation").zeros()
        self._status = self._leaves[0]
        self._places = {
            agent: (kind, at, MaskReader(kind.actions))
            for kind in roster.kinds
            for at, agent in enumerate(kind.agents)
        }
        self._rows = {agent: kind.row + at for agent, (kind, at, _) in self._places.items()}
        self._warned = self._masks_in_infos = False
        self._scripts = _scripts(roster, casting)
        if method := getattr(getattr(env, "unwrapped", env), CURRICULUM, None):
            setattr(self, CURRICULUM, method)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        """Every episode gets a seed from `np_random`, which is what a resume brings back."""
        super().reset(seed=seed)
        for leaf, space in zip(self._leaves, self.roster.observation_space):
            leaf[...] = np.clip(0, space.low, space.high)  # type: ignore[attr-defined]
        self._living: set[Agent] = set()
        self._owed: set[Agent] = set()  # whose last action has no outcome yet
        self._returns: dict[Agent, float] = {}
        self._turn: dict[Agent, Any] = {}  # who acts now, and on what
        self._infos: dict[Agent, Any] = {}
        self._paid = 0.0
        result = self.inner.reset(seed=int(self.np_random.integers(2**31)))
        if self.roster.in_turns:
            self._pass_turns()
        elif isinstance(result, tuple) and len(result) == 2:
            self._meet(result[0], {}, {}, {}, result[1])
        else:
            raise BadFrame(EnvError("no (observations, infos) from reset()"))
        if not self._turn:
            raise BadFrame(EnvError("no living agent from reset()"))
        return self._observation(), self._info()

    def step(self, action: Arrays) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = {agent: self._action(agent, seen, action) for agent, seen in self._turn.items()}
        self._owed.update(actions)
        self._status.fill(0)
        self._turn, self._infos = {}, {}
        if self.roster.in_turns:
            self.inner.step(*actions.values())
            self._pass_turns()
        else:
            self._meet(*self.inner.step(actions))
        for agent in [x for x in self._rows if x in self._living and x not in self.inner.agents]:
            self._take_leave(agent)
        reward, self._paid, info = self._paid / len(self._rows), 0.0, self._info()
        if self._turn:
            return self._observation(), reward, False, False, info
        timed_out = bool((self._status[:, COMPLETES] > self._status[:, TERMINATED]).any())
        return self._observation(), reward, not timed_out, timed_out, info | {PARTS: self._returns}

    def _action(self, agent: Agent, seen: Any, joint: Arrays) -> Any:
        kind, at, reader = self._places[agent]
        if (script := self._scripts.get(agent)) is None:
            return kind.actions.member(joint[kind.action_leaves], at)
        mask = None if kind.mask is None else self._leaves[kind.mask][at : at + 1]
        if isinstance(script, str):
            return kind.actions.member(random_members(kind.actions, mask, [self.np_random]), 0)
        answer = script(seen)
        try:
            leaves = tuple(leaf[None] for leaf in read(kind.actions, answer))
            reader.check(leaves, mask)
        except VALUE_ERRORS as error:
            raise type(error)(f"The script for agent {agent!r} returned {error}.") from None
        return kind.actions.member(leaves, 0)

    def _meet(self, seen: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> None:
        infos = infos or {}
        for agent, reward in rewards.items():
            if agent not in self._owed and not self._warned and np.any(reward):
                self._warned = True
                warn(
                    f"Agent {agent!r} was paid {reward} in a step that it did not act in, and "
                    "cannot learn from that. Keep it in agents until it has had all its rewards."
                )
        for agent in dict.fromkeys(
            [*self.inner.agents, *(x for x in self._rows if x in self._owed)]
        ):
            ends = terminated.get(agent, False), truncated.get(agent, False)
            if agent not in self.inner.agents and not any(ends):
                ends = True, False
            self._note(agent, seen.get(agent), rewards.get(agent, 0), *ends, infos.get(agent) or {})

    def _take_leave(self, agent: Agent) -> None:
        """It has left `agents` with no last turn, so what `last` would give is read directly."""
        names = "_cumulative_rewards", "terminations", "truncations"
        reward, terminated, truncated = (getattr(self.inner, x, {}).get(agent, 0) for x in names)
        seen = self.inner.observe(agent) if truncated and not terminated else None
        self._note(agent, seen, reward, bool(terminated or not truncated), bool(truncated), {})

    def _pass_turns(self) -> None:
        """Past the agents that are done, to one that must act. `last` has all that each has earned
        since it last acted, on whoever's turn."""
        env, passed = self.inner, set()
        while env.agents and not self._turn:
            if (agent := env.agent_selection) in passed:
                raise BadFrame(EnvError(f"another turn for agent {agent!r}, which was done"))
            self._note(agent, *env.last())
            if not self._turn:
                passed.add(agent)
                env.step(None)

    def _note(
        self, agent: Agent, seen: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        try:
            if agent not in self._rows:
                raise EnvError("a name that is not in possible_agents")
            ends = terminated, truncated
            if type(terminated) is not bool or type(truncated) is not bool:
                ends = read_flag(terminated, "terminated"), read_flag(truncated, "truncated")
            done, reward = ends[0] or ends[1], read_reward(reward)
            if seen is not None:
                seen = self._keep(agent, seen, info, done)
            elif not ends[0]:  # a time-out bootstraps from it
                raise EnvError("no observation")
        except (*VALUE_ERRORS, EnvError, BadFrame) as error:
            cause = error.args[0] if isinstance(error, BadFrame) else error
            raise BadFrame(type(cause)(f"{cause}, for agent {agent!r}")) from None
        self._returns[agent] = self._returns.get(agent, 0.0) + reward
        self._paid += reward
        status = self._status[self._rows[agent]]
        if agent in self._owed:
            self._owed.remove(agent)
            status[COMPLETES:] = 1, reward, *ends
        if info:
            self._infos[agent] = info
        if done:
            self._living.discard(agent)
        else:
            status[ACTS], status[BEGINS] = 1, agent not in self._living
            self._living.add(agent)
            self._turn[agent] = seen

    def _keep(self, agent: Agent, seen: Any, info: Any, done: bool) -> Any:
        """Write the agent's observation and mask. Returns the former as its policy sees it."""
        (kind, at, reader), mask = self._places[agent], offered_mask(seen, info)
        in_info = mask is not None and offered_mask(seen, {}) is None
        if stack := self._stacks.get(agent):
            seen = stack.push(seen, first=agent not in self._living)
        for leaf, values in zip(self._leaves[kind.leaves], read(kind.observations, seen)):
            leaf[at] = values
        if kind.mask is not None:
            self._masks_in_infos |= in_info
            try:
                self._leaves[kind.mask][at] = 1 if mask is None else reader.read(mask)
            except SpaceError:
                if not done:  # an agent that is done keeps its last mask, to bootstrap with
                    raise
        return seen

    def _observation(self) -> Arrays:
        if state := self.roster.state:
            try:
                found = read(state, self.inner.state())
            except VALUE_ERRORS as error:
                raise BadFrame(error) from None
            for leaf, values in zip(self._leaves[self.roster.state_leaves], found):
                leaf[...] = values
        return self._leaves

    def _info(self) -> dict[str, Any]:
        """Each key's values by agent."""
        info: dict[str, Any] = {}
        for agent, own in self._infos.items():
            for key, value in own.items():
                info.setdefault(key, {})[agent] = value
        if "is_success" in info:
            info["is_success"] = np.mean(list(info["is_success"].values()))
        return info

    def masks_in_infos(self) -> bool:
        return self._masks_in_infos

    def parts(self, reward: float) -> dict[Agent, float]:
        return dict(self._returns)

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        self.inner.close()


def offered_mask(observation: Any, info: Any) -> Any:
    mask = observation.get("action_mask") if isinstance(observation, dict) else None
    return info.get("action_mask") if mask is None else mask


def _scripts(roster: Roster, casting: Casting) -> dict[Agent, Any]:
    for agent, script in casting.opponents.items():
        if agent not in roster.spaces:
            raise SettingError(
                f"There is no agent {agent!r}. {suggestion(agent, map(str, roster.spaces))}"
            )
        if not is_script(script):
            raise SettingError(f"An opponent is 'random' or a function, not {brief(script)}.")
    names = roster.assign(casting.mapping).items()
    return {x: casting.scripts[name] for x, name in names if name in casting.scripts} | dict(
        casting.opponents
    )
