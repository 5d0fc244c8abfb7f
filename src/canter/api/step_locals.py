"""The `locals` that a callback reads, under SB3's names."""

from collections.abc import Iterator
from typing import Any

from canter.core.records import PARTS, Chunk, Episode
from canter.envs.slots import Slots

_OF_THE_STEP = ("actions", "rewards", "dones", "infos", "new_obs")


class StepLocals(dict[str, Any]):
    """A dict that builds the last step's entries when they are read, and so is free until then."""

    def __init__(self, envs: Slots, /, **constants: Any) -> None:
        super().__init__(constants)
        self._envs = envs
        self.step: tuple[Chunk, int] | None = None  # the chunk, and the step's row in it
        self.finished: list[Episode] = []  # on that step

    def __missing__(self, key: str) -> Any:
        if self.step is None or key not in _OF_THE_STEP:
            raise KeyError(key)
        (chunk, t), envs = self.step, self._envs
        match key:
            case "actions":
                return self._done([column[t].copy() for column in chunk.action])
            case "rewards":
                return chunk.reward[t].copy()
            case "dones":
                return chunk.terminated[t] | chunk.truncated[t]
            case "infos":
                return [self._info(chunk, t, slot) for slot in range(envs.count)]
        return self._seen([column[t + 1] for column in chunk.observation.leaves])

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
        if chunk.terminated[t, slot] or chunk.truncated[t, slot]:
            info.pop(PARTS, None)
            info["terminal_observation"] = self._seen([x[t] for x in chunk.final], slot)
            info["TimeLimit.truncated"] = not chunk.terminated[t, slot]
            episode = next((e for e in self.finished if e.slot == slot), None)
            if episode:
                info.setdefault("episode", {"r": episode.reward, "l": episode.length})
                if episode.parts:
                    info["returns"] = dict(episode.parts)
        return info

    def __iter__(self) -> Iterator[str]:
        yield from super().__iter__()
        if self.step:
            yield from (key for key in _OF_THE_STEP if not dict.__contains__(self, key))

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or bool(self.step and key in _OF_THE_STEP)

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
