"""The `locals` that a callback reads, under SB3's names."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from canter.api.sb3.buffers import scaled_actions
from canter.core.errors import warn
from canter.core.records import PARTS, Chunk, Episode
from canter.envs.slots import Slots

_OF_THE_STEP = ("actions", "rewards", "dones", "infos", "new_obs")
_ON_POLICY = ("clipped_actions", "obs_tensor", "n_steps", "n_rollout_steps", "rollout_buffer")
_JUDGED = ("values", "log_probs")
_OFF_POLICY = ("buffer_actions", "num_collected_steps", "replay_buffer", "learning_starts")
_OF_THE_LAST = {"done": "dones", "info": "infos"}  # SB3's loops over the copies leave these


class StepLocals(dict[str, Any]):
    """A dict that builds the last step's entries when they are read, and so is free until then."""

    def __init__(self, envs: Slots, /, **constants: Any) -> None:
        super().__init__(constants)
        self._envs, self._started = envs, time.time()
        self._model: Any = constants.get("self")
        self._step: tuple[Chunk, int] | None = None  # the chunk, and the step's row in it
        self._finished: list[Episode] = []  # on that step
        self._offered: tuple[str, ...] = _OF_THE_STEP
        if (model := self._model) is not None and type(self) is StepLocals:
            self._offered += (*_OF_THE_LAST, "env", "iteration", "action_masks")
            if hasattr(type(model), "rollout_buffer"):
                self._offered += _ON_POLICY + _JUDGED * ("Lstm" not in model.policy)
            elif hasattr(type(model), "replay_buffer"):
                self._offered += _OFF_POLICY
        self._built: list[str] = []

    def move_to(self, chunk: Chunk | None, t: int, finished: list[Episode]) -> None:
        if self._built:
            self.check_unchanged()
            while self._built:
                self.pop(self._built.pop(), None)
        self._step, self._finished = (chunk, t) if chunk else None, finished

    def check_unchanged(self) -> None:
        """In SB3 a callback can change the rewards that are learnt from."""
        read = "rewards" in self._built and self._model is not None
        if read and np.asarray(self["rewards"]).tobytes() != self._rewards:
            warn("A callback changed its copy of the rewards, to no effect. Use a wrapper.")

    def __missing__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        value = self[key] = self._build(key)
        self._built.append(key)
        return value

    def _build(self, key: str) -> Any:
        assert self._step is not None
        (chunk, t), model = self._step, self._model
        match key:
            case "actions" | "clipped_actions":
                return self._done([column[t].copy() for column in chunk.action])
            case "rewards":
                self._rewards = chunk.reward[t].tobytes()
                return chunk.reward[t].copy()
            case "dones":
                return chunk.terminated[t] | chunk.truncated[t]
            case "infos":
                return [self._info(chunk, t, slot) for slot in range(self._envs.count)]
            case "new_obs" | "obs_tensor":
                return self._seen([x[t + (key == "new_obs")] for x in chunk.observation.leaves])
            case "action_masks":
                return None if chunk.observation.mask is None else chunk.observation.mask[t].copy()
            case "done" | "info":
                return self[_OF_THE_LAST[key]][-1]
            case "buffer_actions":
                return scaled_actions(self._envs.actions, [x[t] for x in chunk.action], 1)
            case "n_steps" | "num_collected_steps":
                return t + (key != "n_steps")
            case "n_rollout_steps":
                return len(chunk.reward)
            case "iteration":
                return model._trainer.progress.iterations
            case "values" | "log_probs":
                masks, judge = chunk.observation.mask, model._predictor
                query = judge.read(
                    self["obs_tensor"], None, None, None if masks is None else masks[t]
                )
                if key == "values":
                    return judge.values(query)[:, None]
                drawn = chunk.extras[: len(judge.policy.noise)]
                return judge.log_probs(query, tuple(x[t] for x in drawn))
        return getattr(model, key)

    def _done(self, leaves: list[Any]) -> Any:
        return self._envs.actions.join(leaves)

    def _seen(self, leaves: list[Any], slot: int | None = None) -> Any:
        """The observations of all slots, or of one. They share no memory with the chunk."""
        layout = self._envs.observations
        return (
            layout.join([x.copy() for x in leaves]) if slot is None else layout.member(leaves, slot)
        )

    def _info(self, chunk: Chunk, t: int, slot: int) -> dict[str, Any]:
        info = self._envs.info(slot)
        info["TimeLimit.truncated"] = False
        if chunk.terminated[t, slot] or chunk.truncated[t, slot]:
            info.pop(PARTS, None)
            info["terminal_observation"] = self._seen([x[t] for x in chunk.final], slot)
            info["TimeLimit.truncated"] = not chunk.terminated[t, slot]
            episode = next((e for e in self._finished if e.slot == slot), None)
            if episode:
                seconds = round(time.time() - self._started, 6)
                info.setdefault("episode", {"r": episode.reward, "l": episode.length, "t": seconds})
                if episode.parts:
                    info["returns"] = dict(episode.parts)
        return info

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*super().__iter__(), *(self._offered if self._step else ())]))

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or bool(self._step and key in self._offered)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def keys(self) -> Any:
        return dict.fromkeys(iter(self)).keys()

    def items(self) -> Any:
        return {key: self[key] for key in self}.items()

    def values(self) -> Any:
        return {key: self[key] for key in self}.values()


class PartnerLocals(StepLocals):
    def _seen(self, leaves: list[Any], slot: int | None = None) -> Any:
        return super()._seen(leaves, slot)[0]


class TeamLocals(StepLocals):
    """Actions and observations are dicts by agent. Those of an agent off its turn mean nothing."""

    def _done(self, leaves: list[Any]) -> Any:
        return {
            agent: kind.actions.join([x[:, at] for x in leaves[kind.action_leaves]])
            for agent, kind, at in self._places()
        }

    def _seen(self, leaves: list[Any], slot: int | None = None) -> Any:
        rows = slice(None) if slot is None else slot
        return {
            agent: kind.observations.join([x[rows, at].copy() for x in leaves[kind.leaves]])
            for agent, kind, at in self._places()
        }

    def _places(self) -> Iterator[tuple[Any, Any, int]]:
        roster: Any = self._envs.traits.roster
        return ((x, kind, at) for kind in roster.kinds for at, x in enumerate(kind.agents))


def step_locals(model: Any, envs: Slots, /, **constants: Any) -> StepLocals:
    kind = TeamLocals if envs.traits.roster else model._step_locals if model else StepLocals
    return kind(envs, **constants)
