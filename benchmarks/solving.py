"""The time from launch to a solved task: python -m benchmarks.solving [CASE ...]

It needs Linux, and a machine that is doing nothing else. docs/benchmarks.md gives the method.
"""

import os
import tempfile
from math import inf
from statistics import median

from benchmarks import speed
from benchmarks.records import run_cases, table

SEEDS = range(5)
# The algorithm, the return to reach, and RL Baselines3 Zoo's settings (Raffin 2020) for SB3.
TASKS = {
    "CartPole-v1": (
        *("PPO", 475),
        {"steps": 100_000, "n_envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20}
        | {"gamma": 0.98, "gae_lambda": 0.8, "learning_rate": "lin_1e-3", "clip_range": "lin_0.2"},
    ),
    "Pendulum-v1": ("SAC", -200, {"steps": 20_000, "learning_rate": 1e-3}),
    "LunarLander-v3": (
        *("PPO", 200),
        {"steps": 1_000_000, "n_envs": 16, "n_steps": 1024, "n_epochs": 4}
        | {"gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
    ),
}
LAUNCH = "first-update"
PATIENCE = {"LunarLander-v3": {"patience": 180}}  # seconds; SB3's whole budget takes 20 minutes


def run_task(name, results):
    """The seeds share a compilation cache, which is empty for the first."""
    algorithm, goal, zoo = TASKS[name]
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as cache:
        for seed in SEEDS:
            work = speed.case(algorithm, name, None, warm_up=0, **zoo)
            work |= {"goal": goal, "seed": seed, **PATIENCE.get(name, {})}
            # Small networks are faster in PyTorch on one thread, and SAC's on all.
            for library, threads in ("canter", cores), ("sb3", cores if algorithm == "SAC" else 1):
                run = speed.measure(speed.job(library, work), threads, cache)
                results.add(name, {"library": library, "seed": seed, **run})


def run_launch(name, results):
    """PPO's defaults on CartPole. The first run fills the cache, and is not counted."""
    work, cores = (
        speed.case("PPO", "CartPole-v1", None, steps=2048, warm_up=0),
        len(os.sched_getaffinity(0)),
    )
    with tempfile.TemporaryDirectory() as cache:
        speed.measure(speed.job("canter", work), cores, cache)
        for _ in range(speed.ROUNDS):
            for library, threads in ("canter", cores), ("sb3", 1):
                run = speed.measure(speed.job(library, work), threads, cache)
                results.add(name, {"library": library, **run})


RUNNERS = {LAUNCH: run_launch, **dict.fromkeys(TASKS, run_task)}


def time_taken(runs, library):
    """The median time, with an unsolved run as endless, and as if solved when it stopped."""
    runs = [x for x in runs if x["library"] == library]
    most = median(x["seconds"] if x.get("solved", True) else inf for x in runs)
    least = median(x["seconds"] for x in runs)
    steps = f"{median(x['steps'] for x in runs):,.0f} steps"
    text = f"{least:.1f} s, {steps}" if most == least else f"unsolved at {least:.1f} s, {steps}"
    return least, most, text


def report(cases):
    """A run that ended unsolved counts against Canter's lead, whichever library's it was."""
    rows = []
    for name in filter(cases.__contains__, RUNNERS):
        _, ours, our_text = time_taken(cases[name]["runs"], "canter")
        least, most, their_text = time_taken(cases[name]["runs"], "sb3")
        label = "the first update, second run" if name == LAUNCH else f"{name}, {TASKS[name][1]}"
        lead = speed.verdict(least / ours, 1 if name == LAUNCH else 5)
        rows.append([label, our_text, their_text, lead if least == most else f"over {lead}"])
    return table(["from launch to", "Canter", "SB3", "Canter's lead"], rows)


if __name__ == "__main__":
    run_cases(__doc__, RUNNERS, report, "solving.json")
