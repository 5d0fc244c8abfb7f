"""What the algorithms learn: python -m benchmarks.scores [CASE ...]

Each case trains on seeds 0 to 4, and scores the final deterministic policy on fresh episodes.
"""

import argparse
from statistics import median
from typing import Any, NamedTuple

import canter
from benchmarks.records import RESULTS, Results, table
from benchmarks.tasks import Cue

CUE = {"n_envs": 8, "n_steps": 64, "batch_size": 128, "n_epochs": 4, "learning_rate": 3e-3}


class Case(NamedTuple):
    algorithm: str
    policy: str
    env: Any
    steps: int
    bound: float  # that the median must reach; or, for a control, not pass
    settings: Any = None  # None for the preset
    control: bool = False
    episodes: int = 20


CASES = {
    "ppo-cartpole": Case("PPO", "MlpPolicy", "CartPole-v1", 100_000, 475),
    "ppo-pendulum": Case("PPO", "MlpPolicy", "Pendulum-v1", 100_000, -200),
    "a2c-cartpole": Case("A2C", "MlpPolicy", "CartPole-v1", 500_000, 450),
    # A coin is right in over 60% of 20 episodes one time in eight, so the cue task plays 200.
    "recurrent-ppo-cue": Case(
        "PPO",
        "MlpLstmPolicy",
        Cue,
        100_000,
        0.95,
        {**CUE, "policy_kwargs": {"lstm_hidden_size": 32}},
        episodes=200,
    ),
    "feed-forward-ppo-cue": Case("PPO", "MlpPolicy", Cue, 100_000, 0.6, CUE, True, 200),
}


def score(case, seed):
    settings = case.settings or {"preset": "auto"}
    with getattr(canter, case.algorithm)(case.policy, case.env, seed=seed, **settings) as model:
        model.learn(case.steps)
    return canter.evaluate_policy(model, case.env, case.episodes, seed=seed)[0]


def report(cases):
    rows = []
    for name, saved in cases.items():
        case, scores = CASES[name], [run["score"] for run in saved["runs"]]
        met = median(scores) <= case.bound if case.control else median(scores) >= case.bound
        target = f"{'at most' if case.control else 'at least'} {case.bound}"
        spread = f"{min(scores):.3g} to {max(scores):.3g}"
        verdict = target if met else f"{target}, MISSED"
        rows.append([name, f"{case.steps:,}", f"{median(scores):.3g}", spread, verdict])
    return table(["case", "steps", "median", "range", "target"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of: {', '.join(CASES)} (default: all)")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5), help="tune on others")
    parser.add_argument("--out", default=RESULTS / "scores.json", help="the raw results' file")
    parser.add_argument("--report", action="store_true", help="only print the saved results")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    results = Results(arguments.out)
    for name in () if arguments.report else arguments.cases or CASES:
        results.begin(name)
        for seed in arguments.seeds:
            results.add(name, {"seed": seed, "score": score(CASES[name], seed)})
    print(report(results.cases))


if __name__ == "__main__":
    main()
