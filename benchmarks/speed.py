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
SBX_TARGET = 3
MEMORY_LIMIT = 600  # MB


def case(algorithm, env, target, n_envs=1, steps=20_480, warm_up=2_560, **settings):
    work = {"algorithm": algorithm, "env": env, "n_envs": n_envs, "settings": settings}
    return {**work, "steps": steps, "warm_up": warm_up, "target": target}


STEADY = {
    "ppo-cartpole": case("PPO", "CartPole-v1", 15),
    "ppo-cartpole-8": case(
        "PPO", "CartPole-v1", 6, n_envs=8, steps=51_200, n_steps=32, batch_size=256, n_epochs=20
    ),
    "ppo-halfcheetah": case("PPO", "HalfCheetah-v5", 7),
    "a2c-cartpole": case("A2C", "CartPole-v1", 8),
}
COLD = {"cold-preset": [], "cold-defaults": ["--no-preset"]}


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
    """From a shorter trial at each count, which is not reported."""
    cores = len(os.sched_getaffinity(0))
    counts = sorted({n for n in (1, 2, 4, 8, cores) if n <= cores})
    trial = {**work, "warm_up": 1_024, "steps": 4_096 if library != "canter" else 40_960}
    return max(counts, key=lambda threads: measure(job(library, trial), threads)["speed"])


def run_steady(name, results):
    work = STEADY[name]
    libraries = [key for key in LIBRARIES if key != "sbx" or work["algorithm"] != "A2C"]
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
    tuned = {} if COLD[name] else tomllib.loads(presets.read_text())["PPO"]["CartPole-v1"]
    work = case("PPO", "CartPole-v1", None, **{**tuned, "steps": 100_000, "warm_up": 0})
    command = ["-m", "canter", "train", "ppo", "CartPole-v1", "--steps", "100000", "--seed", "0"]
    threads, cores = best_threads("sb3", work), len(os.sched_getaffinity(0))
    for _ in range(ROUNDS):
        results.add(name, {"library": "canter", **measure(command + COLD[name], cores)})
        results.add(name, {"library": "sb3", **measure(job("sb3", work), threads)})


def run_memory(name, results):
    for steps in (100_000, 1_000_000) * ROUNDS:
        command = ["-m", "canter", "train", "ppo", "CartPole-v1", "--steps", str(steps)]
        run = measure(command, len(os.sched_getaffinity(0)))
        results.add(name, {"library": "canter", "steps": steps, **run})


RUNNERS = dict.fromkeys(STEADY, run_steady) | dict.fromkeys(COLD, run_cold) | {"memory": run_memory}


def middle(runs, field, **match):
    values = [run[field] for run in runs if match.items() <= run.items()]
    return median(values) if values else None


def verdict(ratio, target):
    return f"{ratio:.1f}x (target {target}x{'' if ratio >= target else ', MISSED'})"


def report(cases):
    steady, cold, memory = [], [], []
    for name, saved in cases.items():
        runs = saved["runs"]
        if name in STEADY:
            ours = middle(runs, "speed", library="canter")
            for library, label in LIBRARIES.items():
                if (speed := middle(runs, "speed", library=library)) is None:
                    continue
                target = {"sb3": STEADY[name]["target"], "sbx": SBX_TARGET}.get(library)
                fields = (middle(runs, key, library=library) for key in ("seconds", "memory"))
                threads = middle(runs, "threads", library=library)
                lead = verdict(ours / speed, target) if target else ""
                steady.append([name, label, threads, f"{speed:,.0f}", lead, *fields])
        elif name in COLD:
            ours, theirs = (middle(runs, "seconds", library=key) for key in ("canter", "sb3"))
            cold.append([name, ours, theirs, verdict(theirs / ours, 3)])
        else:
            for steps in sorted({run["steps"] for run in runs}):
                peak = middle(runs, "memory", steps=steps)
                memory.append([f"{steps:,}", f"{peak}{'' if peak <= MEMORY_LIMIT else ', MISSED'}"])
    columns = ["threads", "steps/s", "Canter's lead", "whole process, s", "peak MB"]
    tables = [
        (["case", "library", *columns], steady),
        (["case", "Canter, s", "SB3, s", "Canter's lead"], cold),
        (["steps", f"peak MB (limit {MEMORY_LIMIT})"], memory),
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
