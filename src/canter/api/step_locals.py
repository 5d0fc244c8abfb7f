"""The `locals` that a callback reads, under SB3's names."""

from collections.abc import Iterator
from typing import Any

from canter.core.records import Chunk, Episode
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
                return envs.actions.join([column[t].copy() for column in chunk.action])
            case "rewards":
                return chunk.reward[t].copy()
            case "dones":
                return chunk.terminated[t] | chunk.truncated[t]
            case "infos":
                return [self._info(chunk, t, slot) for slot in range(envs.count)]
        return envs.observations.join([column[t + 1].copy() for column in chunk.observation.leaves])

    def _info(self, chunk: Chunk, t: int, slot: int) -> dict[str, Any]:
        info = self._envs.info(slot)
        if chunk.terminated[t, slot] or chunk.truncated[t, slot]:
            final = [column[t] for column in chunk.final[: len(chunk.observation.leaves)]]
            info["terminal_observation"] = self._envs.observations.member(final, slot)
            info["TimeLimit.truncated"] = not chunk.terminated[t, slot]
            episode = next((e for e in self.finished if e.slot == slot), None)
            if episode:
                info.setdefault("episode", {"r": episode.reward, "l": episode.length})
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
