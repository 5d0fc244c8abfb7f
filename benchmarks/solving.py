"""The time from launch to a solved task: python -m benchmarks.solving [CASE ...]

It needs Linux, and a machine that is doing nothing else. docs/benchmarks.md gives the method.
"""

import os
import tempfile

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


def run_task(name, results):
    """The seeds share a compilation cache, which is empty for the first."""
    algorithm, goal, zoo = TASKS[name]
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as cache:
        for seed in SEEDS:
            work = speed.case(algorithm, name, None, warm_up=0, **zoo) | {
                "goal": goal,
                "seed": seed,
            }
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


def report(cases):
    rows = []
    for name in filter(cases.__contains__, RUNNERS):
        runs = [
            x | {"seconds": x["seconds"] if x.get("solved", True) else float("inf")}
            for x in cases[name]["runs"]
        ]
        seconds, steps = (
            [speed.middle(runs, key, library=x) for x in ("canter", "sb3")]
            for key in ("seconds", "steps")
        )
        label = "the first update, second run" if name == LAUNCH else f"{name}, {TASKS[name][1]}"
        cells = (f"{x:.1f} s, {y:,.0f} steps" for x, y in zip(seconds, steps))
        rows.append(
            [label, *cells, speed.verdict(seconds[1] / seconds[0], 1 if name == LAUNCH else 5)]
        )
    return table(["from launch to", "Canter", "SB3", "Canter's lead"], rows)


if __name__ == "__main__":
    run_cases(__doc__, RUNNERS, report, "solving.json")
