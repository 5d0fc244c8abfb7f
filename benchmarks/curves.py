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


def draw(cases, path):
    """A panel for each case that has curves: the median over seeds, and their range."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    drawn = {
        name: [x["curve"] for x in case["runs"]]
        for name, case in cases.items()
        if all("curve" in x for x in case["runs"])
    }
    rows = -(-len(drawn) // 5)
    figure = Figure((13, 1.9 * rows), layout="constrained")
    for place, (name, curves) in enumerate(drawn.items(), 1):
        axes = figure.add_subplot(rows, 5, place)
        values = np.array([curve["values"].split() for curve in curves], float)
        steps = np.arange(1, POINTS + 1) * np.median([x["steps"] for x in curves]) / POINTS
        axes.fill_between(steps, values.min(0), values.max(0), alpha=0.25, linewidth=0)
        axes.plot(steps, np.median(values, 0))
        key = curves[0]["key"]
        axes.set_title(name if key == KEYS[0] else f"{name}: {key.partition('/')[2]}", size=9)
        axes.set(xlim=0, yscale="log" if key == KEYS[2] else "linear")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=80, metadata={"Software": None})
