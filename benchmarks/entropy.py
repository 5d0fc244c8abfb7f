"""Discrete SAC's target entropy, as a share of the largest: python -m benchmarks.entropy

It picks a default, and so uses tuning seeds. Both tasks take the preset for CartPole.
"""

import argparse
import math
from statistics import median

import canter
from benchmarks.records import RESULTS, Results, table

SHARES = 0.1, 0.3, 0.5, 0.7, 0.98
CHOICES = {"CartPole-v1": 2, "Acrobot-v1": 3}
SEEDS = 10, 11, 12


def trial(env, share, seed):
    entropy = share * math.log(CHOICES[env])
    model = canter.SAC("MlpPolicy", env, preset="CartPole-v1", target_entropy=entropy, seed=seed)
    score, _ = canter.evaluate_policy(model.learn(100_000), env, 20, seed=seed)
    temperature = math.exp(model.get_parameters()["policy"]["ent_coef.log"].item())
    return {"share": share, "seed": seed, "score": score, "temperature": temperature}


def report(cases):
    def cells(env, share):
        runs = [run for run in cases[env]["runs"] if run["share"] == share]
        temperature = median(run["temperature"] for run in runs)
        return ", ".join(f"{run['score']:.0f}" for run in runs), f"{temperature:.2g}"

    header = ["share", *(title for env in cases for title in (env, "temperature"))]
    return table(header, [[x, *(c for env in cases for c in cells(env, x))] for x in SHARES])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=RESULTS / "entropy.json", help="the raw results' file")
    results = Results(parser.parse_args().out)
    for env in CHOICES:
        results.begin(env)
        for share in SHARES:
            for seed in SEEDS:
                results.add(env, trial(env, share, seed))
    print(report(results.cases))


if __name__ == "__main__":
    main()
