"""A `Monitor` for a whole batch."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.api.sb3.vec_env import VecEnvWrapper
from canter.common.monitor import ResultsWriter, episode_record
from canter.envs.interface import spec_id


class VecMonitor(VecEnvWrapper):
    def __init__(self, venv: Any, filename: Any = None, info_keywords: Sequence[str] = ()) -> None:
        super().__init__(venv)
        self.t_start, self.info_keywords, self.episode_count = time.time(), tuple(info_keywords), 0
        header = {"t_start": self.t_start, "env_id": str(spec_id(venv))}
        self.results_writer = (
            ResultsWriter(filename, header, self.info_keywords) if filename else None
        )
        self.episode_returns = np.zeros(self.num_envs)
        self.episode_lengths = np.zeros(self.num_envs, int)

    def reset(self) -> Any:
        self.episode_returns[:] = self.episode_lengths[:] = 0
        return self.venv.reset()

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        self.episode_returns += rewards
        self.episode_lengths += 1
        infos = list(infos)
        for slot in np.nonzero(dones)[0].tolist():
            totals = self.episode_returns[slot], self.episode_lengths[slot]
            record = episode_record(*totals, self.t_start, infos[slot], self.info_keywords)
            infos[slot] = {**infos[slot], "episode": record}
            self.episode_returns[slot] = self.episode_lengths[slot] = 0
            self.episode_count += 1
            if self.results_writer:
                self.results_writer.write_row(record)
        return observations, rewards, dones, infos

    def close(self) -> None:
        if self.results_writer:
            self.results_writer.close()
        super().close()
