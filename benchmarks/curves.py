"""Learning curves: the mean return of the recent training episodes, as the log has it."""

import numpy as np

POINTS = 20
KEYS = "rollout/ep_rew_mean", "train/held_out_loss", "train/critic_loss"  # the first that a run has


class Curve:
    """A tracker. It follows the first `learn`, and any that go on from it."""

    def __init__(self):
        self._rows, self._last = {key: [] for key in KEYS}, -1

    def __call__(self, row, step):
        self._last = step if step >= self._last else np.inf
        for key in row.keys() & KEYS if step == self._last else ():
            self._rows[key].append((step, row[key]))

    def follow_peer(self, model):
        from stable_baselines3.common.logger import KVWriter, Logger

        def write(_, row, excluded, step=0):
            self(row, step)

        model.set_logger(Logger(None, [type("Writer", (KVWriter,), {"write": write})()]))

    def saved(self):
        """Its values at equal distances, up to the last step."""
        key = next((key for key in KEYS if self._rows[key]), None)
        if key is None:
            return {}
        steps, values = zip(*self._rows[key])
        found = np.interp(np.arange(1, POINTS + 1) * steps[-1] / POINTS, steps, values)
        text = " ".join(f"{value:.4g}" for value in found)
        return {"curve": {"key": key, "steps": steps[-1], "values": text}}
