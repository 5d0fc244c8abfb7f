"""Canter, SB3 and SBX in turn, on equal work: python -m benchmarks.speed [CASE ...]

It needs Linux, and a machine that is doing nothing else. docs/benchmarks.md gives the method.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from statistics import median

from benchmarks.records import RESULTS, run_cases, table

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
PEERS = {"peer_steps": 8_192, "warm_up": 2_048}
ZOO_PONG = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}
STEADY = {
    "ppo-cartpole": case("PPO", "CartPole-v1", 22, 3, steps=61_440) | PEERS,
    "ppo-cartpole-script": case("PPO", "CartPole-v1", 8, steps=40_960) | PEERS | {"script": True},
    "ppo-cartpole-8": case(
        "PPO", "CartPole-v1", 6, 3, 8, 51_200, n_steps=32, batch_size=256, n_epochs=20
    )
    | {"peer_steps": 15_360},
    "ppo-halfcheetah": case("PPO", "HalfCheetah-v5", 9, 3) | PEERS | {"peer_steps": 6_144},
    "recurrent-ppo-cartpole": case("RecurrentPPO", "CartPole-v1", 5, steps=1_280, warm_up=128)
    | {"peer_steps": 512},
    "ppo-pong": case("PPO", "PongNoFrameskip-v4", 1.3, 1, 8, 1_024, 1_024, **ZOO_PONG),
    "ppo-compiled-pendulum": case(
        "PPO", "Pendulum-v1", 50, 1, 4, 300_000, 4_096, n_steps=1_024, batch_size=256, n_epochs=2
    )
    | {"peer_steps": 16_384, "compiled": "phys2d/Pendulum-v0"},
    "a2c-cartpole": case("A2C", "CartPole-v1", 8, warm_up=500) | {"peer_steps": 3_000},
    "sac-pendulum": case("SAC", "Pendulum-v1", 2.6, 1.35, steps=3_000, warm_up=150)
    | {"peer_steps": 600, "rounds": 5},
    "sac-pendulum-small": case(
        *("SAC", "Pendulum-v1", 10, 1.8),
        steps=3_000,
        warm_up=300,
        batch_size=100,
        policy_kwargs={"net_arch": [64, 64]},
    )
    | {"peer_steps": 800, "rounds": 5},
    "dqn-cartpole": case("DQN", "CartPole-v1", 8, 5, steps=72_000, warm_up=2_000)
    | {"peer_steps": 10_000, "rounds": 5},
    "dqn-cartpole-zoo": case("DQN", "CartPole-v1", 3, 1.2, steps=3_072, warm_up=1_280, **ZOO_DQN),
    "dqn-pong": case(
        "DQN", "PongNoFrameskip-v4", 1.2, 1, steps=320, warm_up=140, buffer_size=10_000
    ),
}
FLOOR, FLOOR_SHARE = ("environment", "forward", "call", "products"), 0.6
COLD = "cold-preset"


def measure(command, threads, cache=None):
    """Run a command on so many cores, with no compiled code to reuse but that in `cache`."""
    cores = sorted(os.sched_getaffinity(0))[:threads]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        # A forced BLAS kernel would slow whichever library leans on NumPy the most.
        env = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        env |= {"OMP_NUM_THREADS": str(threads), "CANTER_CACHE_DIR": cache or f"{folder}/cache"}
        env["PYTHONPATH"] = os.pathsep.join(
            [*env.get("PYTHONPATH", "").split(os.pathsep), str(RESULTS.parents[1])]
        ).lstrip(os.pathsep)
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


def run_steady(name, results, device):
    """In each round every library runs on one core and then on all, in turn."""
    work = STEADY[name] | {"device": device}
    for threads in sorted({1, len(os.sched_getaffinity(0))}) * work.get("rounds", 2):
        for library in "canter", *work["targets"]:
            own = (
                {"floor": True}
                if library == "canter"
                else {"steps": work.get("peer_steps", work["steps"])}
            )
            run = measure(job(library, work | own), threads)
            results.add(name, {"library": library, "device": device, **run})
    done = {round(run["gradient_steps"] / run["steps"], 6) for run in results.cases[name]["runs"]}
    if len(done) != 1:
        raise SystemExit(f"{name}: the libraries took unequal gradient steps a step: {done}")


def run_cold(name, results, device):
    """The command as a user types it, on all cores, against an SB3 script at its best."""
    presets = RESULTS.parents[1] / "src" / "canter" / "api" / "presets.toml"
    tuned = tomllib.loads(presets.read_text())["PPO"]["CartPole-v1"]
    work = case("PPO", "CartPole-v1", None, **{**tuned, "steps": 100_000, "warm_up": 0})
    command = ["-m", "canter", "train", "ppo", "CartPole-v1", "--steps", "100000", "--seed", "0"]
    work, command = work | {"device": device}, [*command, "--set", f"device={device}"]
    for _ in range(ROUNDS):
        results.add(name, {"library": "canter", **measure(command, len(os.sched_getaffinity(0)))})
        results.add(name, {"library": "sb3", **measure(job("sb3", work), 1)})


def run_memory(name, results, device):
    for steps in (100_000, 1_000_000) * ROUNDS:
        command = ["-m", "canter", "train", "ppo", "CartPole-v1", "--steps", str(steps)]
        run = measure([*command, "--set", f"device={device}"], len(os.sched_getaffinity(0)))
        results.add(name, {"library": "canter", "steps": steps, **run})


def run_priorities(name, results, device):
    """What a prioritised sample costs in a full replay, and what it costs the default DQN."""
    for _ in range(ROUNDS):
        for items in 100_000, 1_000_000:
            work = {"items": items, "steps": 20_000}
            results.add(name, {"items": items, **measure(job("sampling", work), 1)})
        for prioritized in False, True:
            work = case("DQN", "CartPole-v1", None, steps=60_000, prioritized=prioritized) | {
                "device": device
            }
            results.add(name, {"prioritized": prioritized, **measure(job("canter", work), 1)})


RUNNERS = dict.fromkeys(STEADY, run_steady)
RUNNERS |= {COLD: run_cold, "memory": run_memory, "priorities": run_priorities}


def middle(runs, field, **match):
    values = [run[field] for run in runs if match.items() <= run.items()]
    return median(values) if values else None


def fastest(runs, library):
    """Its runs on the number of cores that suits it."""
    counts = {run["threads"] for run in runs if run["library"] == library}
    best = max(counts, key=lambda n: middle(runs, "speed", library=library, threads=n), default=0)
    return [run for run in runs if (run["library"], run["threads"]) == (library, best)]


def verdict(ratio, target):
    return f"{ratio:.3g}x (target {target}x{'' if ratio >= target else ', MISSED'})"


def limit(met, text):
    return text if met else f"{text}, MISSED"


def report(cases):
    steady, floors, cold, memory, priorities = [], [], [], [], []
    for name in filter(cases.__contains__, RUNNERS):
        runs = cases[name]["runs"]
        if name in STEADY:
            ours = fastest(runs, "canter")
            for library, label in LIBRARIES.items():
                if not (own := fastest(runs, library)):
                    continue
                target, speed = STEADY[name]["targets"].get(library), middle(own, "speed")
                lead = verdict(middle(ours, "speed") / speed, target) if target else ""
                steady.append(
                    [
                        name,
                        label,
                        own[0]["threads"],
                        f"{speed:,.0f}",
                        lead,
                        round(middle(own, "memory")),
                    ]
                )
            parts = [median(run["floor"][part] for run in ours) for part in FLOOR]
            spent = 1e6 / middle(ours, "speed")
            share = limit(sum(parts) / spent >= FLOOR_SHARE, f"{sum(parts) / spent:.0%}")
            floors.append([name, *(f"{x:,.1f}" for x in (*parts, spent)), share])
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
    columns = ["threads", "steps/s", "Canter's lead", "peak MB"]
    tables = [
        (["case", "library", *columns], steady),
        (["µs a step", *FLOOR, "Canter", f"the floor's share (target {FLOOR_SHARE:.0%})"], floors),
        (["case", "Canter, s", "SB3, s", "Canter's lead"], cold),
        (["steps", f"peak MB (limit {MEMORY_LIMIT})"], memory),
        (["prioritised replay", "cost", "limit"], priorities),
    ]
    return "\n\n".join(table(header, rows) for header, rows in tables if rows)


if __name__ == "__main__":
    device = {"--device": {"default": "cpu", "help": "'cpu' or 'cuda', for every library"}}
    run_cases(__doc__, RUNNERS, report, "speed.json", device)
