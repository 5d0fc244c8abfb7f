"""Canter, SB3 and SBX in turn, on equal work: python -m benchmarks.speed [CASE ...]

It needs Linux, and a machine that is doing nothing else. docs/benchmarks.md gives the method.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from statistics import median

from benchmarks.records import RESULTS, Results, table

ROUNDS = 3
LIBRARIES = {"canter": "Canter", "sb3": "SB3", "sbx": "SBX"}
MEMORY_LIMIT = 600  # MB


def case(algorithm, env, target, sbx=None, n_envs=1, steps=20_480, warm_up=2_560, **settings):
    """`target` is the lead wanted over SB3, and `sbx` that over SBX, where it is compared."""
    work = {"algorithm": algorithm, "env": env, "n_envs": n_envs, "settings": settings}
    targets = {"sb3": target, **({"sbx": sbx} if sbx else {})}
    return {**work, "steps": steps, "warm_up": warm_up, "targets": targets}


ZOO_DQN = {  # RL Baselines3 Zoo's, for CartPole-v1
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1_000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
STEADY = {
    "ppo-cartpole": case("PPO", "CartPole-v1", 15, 3),
    "ppo-cartpole-8": case(
        "PPO", "CartPole-v1", 6, 3, 8, 51_200, n_steps=32, batch_size=256, n_epochs=20
    ),
    "ppo-halfcheetah": case("PPO", "HalfCheetah-v5", 7, 3),
    "a2c-cartpole": case("A2C", "CartPole-v1", 8),
    "sac-pendulum": case("SAC", "Pendulum-v1", 2, 1.1, steps=600, warm_up=150),
    "sac-pendulum-small": case(
        *("SAC", "Pendulum-v1", 6, 1.8),
        steps=1_500,
        warm_up=150,
        batch_size=100,
        policy_kwargs={"net_arch": [64, 64]},
    ),
    "dqn-cartpole": case("DQN", "CartPole-v1", 8, 5, steps=12_000, warm_up=1_000),
    "dqn-cartpole-zoo": case("DQN", "CartPole-v1", 3, 1.2, steps=5_120, warm_up=1_280, **ZOO_DQN),
    "dqn-pong": case("DQN", "PongNoFrameskip-v4", 1.2, steps=400, warm_up=140, buffer_size=10_000),
}
COLD = "cold-preset"


def measure(command, threads):
    """Run a command on so many cores, with no compiled code to reuse."""
    cores = sorted(os.sched_getaffinity(0))[:threads]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        # A forced BLAS kernel would slow whichever library leans on NumPy the most.
        env = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        env |= {"OMP_NUM_THREADS": str(threads), "CANTER_CACHE_DIR": f"{folder}/cache"}
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *command],
            cwd=folder,
            env=env,
            stdout=output,
            stderr=output,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if process.returncode:
        raise SystemExit(f"{command} failed:\n{text}")
    reports = [json.loads(line) for line in text.splitlines() if line.startswith('{"steps"')]
    whole = {"seconds": round(seconds, 2), "memory": round(usage.ru_maxrss * 1024 / 1e6)}
    return {"threads": threads, **whole, **(reports[0] if reports else {})}


def job(library, work):
    return [str(RESULTS.parent / "speed_job.py"), library, json.dumps(work)]


def best_threads(library, work):
    """From the better of two shorter trials at each count, which are not reported."""
    cores = len(os.sched_getaffinity(0))
    counts = sorted({n for n in (1, 2, 4, 8, cores) if n <= cores})
    steps = min(work["steps"], 20_480) // (1 if library == "canter" else 5)
    trial = {**work, "warm_up": work["warm_up"] or 1_024, "steps": steps}
    return max(counts * 2, key=lambda threads: measure(job(library, trial), threads)["speed"])


def run_steady(name, results):
    work = STEADY[name]
    libraries = ["canter", *work["targets"]]
    threads = {library: best_threads(library, work) for library in libraries}
    for _ in range(ROUNDS):
        for library in libraries:
            run = measure(job(library, work), threads[library])
            results.add(name, {"library": library, **run})
    done = {(run["steps"], run["gradient_steps"]) for run in results.cases[name]["runs"]}
    if len(done) != 1:
        raise SystemExit(f"{name}: the libraries did unequal work: {done}")


def run_cold(name, results):
    """The command as a user types it, on all cores, against an SB3 script at its best."""
    presets = RESULTS.parents[1] / "src" / "canter" / "api" / "presets.toml"
    tuned = tomllib.loads(presets.read_text())["PPO"]["CartPole-v1"]
    work = case("PPO", "CartPole-v1", None, **{**tuned, "steps": 100_000, "warm_up": 0})
    command = ["-m", "canter", "train", "ppo", "CartPole-v1", "--steps", "100000", "--seed", "0"]
    threads, cores = best_threads("sb3", work), len(os.sched_getaffinity(0))
    for _ in range(ROUNDS):
        results.add(name, {"library": "canter", **measure(command, cores)})
        results.add(name, {"library": "sb3", **measure(job("sb3", work), threads)})


def run_memory(name, results):
    for steps in (100_000, 1_000_000) * ROUNDS:
        command = ["-m", "canter", "train", "ppo", "CartPole-v1", "--steps", str(steps)]
        run = measure(command, len(os.sched_getaffinity(0)))
        results.add(name, {"library": "canter", "steps": steps, **run})


def run_priorities(name, results):
    """What a prioritised sample costs in a full replay, and what it costs the default DQN."""
    for _ in range(ROUNDS):
        for items in 100_000, 1_000_000:
            work = {"items": items, "steps": 20_000}
            results.add(name, {"items": items, **measure(job("sampling", work), 1)})
        for prioritized in False, True:
            work = case("DQN", "CartPole-v1", None, steps=60_000, prioritized=prioritized)
            results.add(name, {"prioritized": prioritized, **measure(job("canter", work), 1)})


RUNNERS = dict.fromkeys(STEADY, run_steady)
RUNNERS |= {COLD: run_cold, "memory": run_memory, "priorities": run_priorities}


def middle(runs, field, **match):
    values = [run[field] for run in runs if match.items() <= run.items()]
    return median(values) if values else None


def verdict(ratio, target):
    return f"{ratio:.3g}x (target {target}x{'' if ratio >= target else ', MISSED'})"


def limit(met, text):
    return text if met else f"{text}, MISSED"


def report(cases):
    steady, cold, memory, priorities = [], [], [], []
    for name in filter(cases.__contains__, RUNNERS):
        runs = cases[name]["runs"]
        if name in STEADY:
            ours = middle(runs, "speed", library="canter")
            for library, label in LIBRARIES.items():
                if (speed := middle(runs, "speed", library=library)) is None:
                    continue
                target = STEADY[name]["targets"].get(library)
                fields = (middle(runs, key, library=library) for key in ("seconds", "memory"))
                threads = middle(runs, "threads", library=library)
                lead = verdict(ours / speed, target) if target else ""
                steady.append([name, label, threads, f"{speed:,.0f}", lead, *fields])
        elif name == COLD:
            ours, theirs = (middle(runs, "seconds", library=key) for key in ("canter", "sb3"))
            cold.append([name, ours, theirs, verdict(theirs / ours, 3)])
        elif name == "priorities":
            few, many = (middle(runs, "speed", items=items) for items in (100_000, 1_000_000))
            plain, chosen = (middle(runs, "speed", prioritized=x) for x in (False, True))
            cost, loss = few / many, 1 - chosen / plain
            priorities = [
                ["a sample at 1M items, against 100k", f"{cost:.2f}x", limit(cost <= 2, "2x")],
                ["the default DQN's loss of speed", f"{loss:.0%}", limit(loss <= 1 / 3, "33%")],
            ]
        else:
            for steps in sorted({run["steps"] for run in runs}):
                peak = middle(runs, "memory", steps=steps)
                memory.append([f"{steps:,}", f"{peak}{'' if peak <= MEMORY_LIMIT else ', MISSED'}"])
    columns = ["threads", "steps/s", "Canter's lead", "whole process, s", "peak MB"]
    tables = [
        (["case", "library", *columns], steady),
        (["case", "Canter, s", "SB3, s", "Canter's lead"], cold),
        (["steps", f"peak MB (limit {MEMORY_LIMIT})"], memory),
        (["prioritised replay", "cost", "limit"], priorities),
    ]
    return "\n\n".join(table(header, rows) for header, rows in tables if rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of: {', '.join(RUNNERS)} (default: all)")
    parser.add_argument("--out", default=RESULTS / "speed.json", help="the raw results' file")
    parser.add_argument("--report", action="store_true", help="only print the saved results")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(RUNNERS):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    results = Results(arguments.out)
    for name in () if arguments.report else arguments.cases or RUNNERS:
        results.begin(name)
        RUNNERS[name](name, results)
    print(report(results.cases))


if __name__ == "__main__":
    main()
