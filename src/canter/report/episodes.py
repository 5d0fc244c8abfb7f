"""The most recent episodes, as the logs summarise them."""

from collections import deque
from collections.abc import Iterable
from statistics import fmean

from canter.core.records import Episode, State


class RecentEpisodes:
    def __init__(self, window: int) -> None:
        self._episodes: deque[Episode] = deque(maxlen=window)

    def extend(self, episodes: Iterable[Episode]) -> None:
        self._episodes.extend(episodes)

    def clear(self) -> None:
        self._episodes.clear()

    def summary(self) -> dict[str, float]:
        episodes = list(self._episodes)  # in one go: the progress bar reads from its own thread
        if not episodes:
            return {}
        _, rewards, lengths, outcomes = zip(*episodes)
        row = {"rollout/ep_rew_mean": fmean(rewards), "rollout/ep_len_mean": fmean(lengths)}
        if successes := [outcome for outcome in outcomes if outcome is not None]:
            row["rollout/success_rate"] = fmean(successes)
        return row

    def get_state(self) -> State:
        return {"episodes": [list(episode) for episode in self._episodes]}

    def set_state(self, state: State) -> None:
        self.clear()
        self.extend(Episode(*episode) for episode in state["episodes"])
