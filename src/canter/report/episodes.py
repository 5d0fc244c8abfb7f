"""The most recent episodes, as the logs summarise them."""

from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from canter.core.records import Episode, State


def returns_by_name(episodes: Iterable[Episode]) -> dict[Any, list[float]]:
    """For each agent or partner, over the episodes that it was in."""
    returns: dict[Any, list[float]] = {}
    for episode in episodes:
        for name, value in (episode.parts or {}).items():
            returns.setdefault(name, []).append(value)
    return returns


def _as_info(episode: Episode) -> dict[str, Any]:
    return {**(episode.record or {}), "r": episode.reward, "l": episode.length}


class RecentEpisodes:
    def __init__(self, window: int, info_keys: Mapping[str, str]) -> None:
        self._info_keys = info_keys
        self._episodes: deque[Episode] = deque(maxlen=window)
        self._infos: deque[Any] | None = None  # kept up only once someone has asked

    def extend(self, episodes: Iterable[Episode]) -> None:
        self._episodes.extend(episodes := list(episodes))
        if self._infos is not None:
            self._infos.extend(map(_as_info, episodes))

    def clear(self) -> None:
        self._episodes.clear()
        self._infos = None

    def as_infos(self) -> deque[Any]:
        if self._infos is None:
            self._infos = deque(map(_as_info, self._episodes), self._episodes.maxlen)
        return self._infos

    def successes(self) -> deque[float]:
        return deque(x.success for x in self._episodes if x.success is not None)

    def summary(self) -> dict[str, float]:
        episodes = list(self._episodes)  # in one go: the progress bar reads from its own thread
        if not episodes:
            return {}
        _, rewards, lengths, outcomes, picked, *_ = zip(*episodes)
        row = {"rollout/ep_rew_mean": fmean(rewards), "rollout/ep_len_mean": fmean(lengths)}
        if successes := [outcome for outcome in outcomes if outcome is not None]:
            row["rollout/success_rate"] = fmean(successes)
        for name, returns in returns_by_name(episodes).items():
            row[f"rollout/{name}/ep_rew_mean"] = fmean(returns)
        numbers = [found for found in picked if found is not None]
        for name in dict.fromkeys(name for found in numbers for name in found):
            values = [found[name] for found in numbers if name in found]
            summed = self._is_summed(name)  # then an episode that never gave it counts as zero
            row[f"progress/{name}"] = sum(values) / len(numbers if summed else values)
        return row

    def _is_summed(self, name: str) -> bool:
        keys = [key for key in self._info_keys if f"{name}/".startswith(f"{key}/")]
        return bool(keys) and self._info_keys[max(keys, key=len)] == "sum"

    def mean_return(self) -> float | None:
        return fmean([episode.reward for episode in self._episodes]) if self._episodes else None

    def get_state(self) -> State:
        return {"episodes": [episode.saved() for episode in self._episodes]}

    def set_state(self, state: State) -> None:
        self.clear()
        self.extend(Episode(*episode) for episode in state["episodes"])
