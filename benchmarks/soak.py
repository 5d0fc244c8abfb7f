"""Kill a run again and again, and resume it each time: python -m benchmarks.soak

The run must end with the weights and the log of one that never stopped.
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import canter
from benchmarks.records import RESULTS, Results, table

# Saving takes about half of this run's time, so that many kills fall inside a write.
SETTINGS = {
    "seed": 0,
    "prioritized": True,
    "normalize": True,
    "n_steps": 3,
    "n_envs": 2,
    "buffer_size": 5_000,
    "learning_rate": "lin_1e-3",
    "target_update_interval": 100,
    "checkpoint_freq": 50,
}


def logged(folder):
    """A run's rows, without the clock's readings."""
    counted = "time/total_timesteps", "time/iterations"
    with Path(folder, "progress.csv").open(newline="", encoding="utf-8") as file:
        return [
            {key: x for key, x in row.items() if key in counted or not key.startswith("time/")}
            for row in csv.DictReader(file)
        ]


def start(*words):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, "-m", "canter", *map(str, words)], **quiet)


def train(folder, steps):
    settings = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    words = "dqn", "CartPole-v1", "--no-preset", "--steps", steps, "--run-dir", folder
    return start("train", *words, *settings)


def newest(folder):
    return max((int(path.stem) for path in folder.glob("checkpoints/*.zip")), default=-1)


def soak(root, kills, steps, seed=0):
    """Each kill falls at a random moment after the run has got past the last one."""
    generator, whole, killed = random.Random(seed), Path(root, "whole"), Path(root, "killed")
    if train(whole, steps).wait():
        raise RuntimeError("The run that is never stopped failed.")
    torn = 0
    for kill in range(kills):
        reached = max(newest(killed), 0) + 3 * SETTINGS["checkpoint_freq"]
        with start("resume", killed) if kill else train(killed, steps) as process:
            try:
                while newest(killed) < reached and process.poll() is None:
                    time.sleep(0.005)
                time.sleep(generator.uniform(0, 0.05))
                if process.poll() is not None:
                    raise RuntimeError(f"The run ended with {process.returncode} before a kill.")
            finally:
                process.kill()
        torn += any(killed.rglob("*.part"))
        with warnings.catch_warnings():
            warnings.simplefilter("error", canter.CanterWarning)  # such as a damaged checkpoint
            canter.load(killed)
    if start("resume", killed).wait():
        raise RuntimeError("The last resume failed.")
    ours, theirs = (canter.load(path).get_parameters()["policy"] for path in (killed, whole))
    return {
        "kills": kills,
        "inside a write": torn,
        "same weights": all(np.array_equal(ours[name], theirs[name]) for name in theirs),
        "same log": logged(killed) == logged(whole),
    }


def report(cases):
    (run,) = cases["kills"]["runs"]
    return table(list(run), [[{"True": "yes", "False": "NO"}.get(str(x), x) for x in run.values()]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--out", default=RESULTS / "soak.json", help="the raw results' file")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    results.begin("kills")
    with tempfile.TemporaryDirectory() as root:
        results.add("kills", found := soak(root, arguments.kills, 1_000 * (arguments.kills + 2)))
    print(report(results.cases))
    sys.exit(not (found["same weights"] and found["same log"]))


if __name__ == "__main__":
    main()
