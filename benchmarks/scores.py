"""What the algorithms learn: python -m benchmarks.scores [CASE ...]

Each case trains on seeds 0 to 4, and scores the final deterministic policy on fresh episodes.
"""

import argparse
import importlib
import itertools
import math
from statistics import fmean, median
from typing import Any, NamedTuple

import canter
from benchmarks.records import RESULTS, Results, table
from benchmarks.speed_job import make_peer
from benchmarks.tasks import BitFlip, Catch, Chain, Conventions, Cue
from canter.api.presets import find_preset


def mean_return(model, case, seed):
    if case.steps:
        model.learn(case.steps)
    return canter.evaluate_policy(model, case.env, case.episodes, seed=seed)[0]


def share_solved(model, case, seed):
    """Of episodes that end with `is_success`."""
    solved = []

    def note(at, _):
        solved.extend([at["info"]["is_success"]] * bool(at["done"]))

    canter.evaluate_policy(
        model.learn(case.steps), case.env, case.episodes, callback=note, seed=seed
    )
    return fmean(solved)


def found_far_end(model, case, seed):
    """1 if the final policy collects the chain's far reward, and otherwise 0."""
    rewards = []
    canter.evaluate_policy(
        model.learn(case.steps), case.env, 1, callback=lambda at, _: rewards.append(at["reward"])
    )
    return float(1 in rewards)


def lead_over_random(model, case, seed):
    """The team's mean return, less that of random agents on the same episodes."""
    chance = dict.fromkeys(model.policy_mapping, "random")
    random, _ = canter.evaluate_policy(model, case.env, case.episodes, seed=seed, opponents=chance)
    return mean_return(model, case, seed) - random


def share_lost(model, case, seed):
    """To a random player, with each side to begin. An illegal move fails the run."""
    model.learn(case.steps)
    lost, how = [], {"seed": seed, "by_agent": True, "return_episode_rewards": True}
    for ours, theirs in itertools.permutations(model.policy_mapping):
        returns, _ = canter.evaluate_policy(
            model, case.env, case.episodes // 2, opponents={theirs: "random"}, **how
        )
        # PettingZoo ends the game at an illegal move, with -1 for one side and 0 for the other.
        assert not any(map(sum, zip(*returns.values()))), "an illegal move"
        lost += [outcome < 0 for outcome in returns[ours]]
    return fmean(lost)


def worst_partner(model, case, seed):
    model.learn(case.steps)
    return min(
        canter.evaluate_policy(model, case.env, case.episodes, seed=seed, partner=partner)[0]
        for partner in model.partners
    )


def adapting_over_scratch(model, case, seed):
    """The steps to 0.9 with a fifth partner, as a share of those that a new model needs."""

    def steps_needed(learner):
        while canter.evaluate_policy(learner, case.env, case.episodes, seed=seed)[0] < 0.9:
            if learner.num_timesteps >= case.steps:
                return math.inf
            learner.learn(learner.n_steps, reset_num_timesteps=False)
        return learner.num_timesteps

    alone = case._replace(settings={**case.settings, "partners": [4], "marginal_coef": 0})
    return steps_needed(model.learn(case.steps).adapt(4)) / steps_needed(make_model(alone, seed))


class Case(NamedTuple):
    algorithm: str
    env: Any
    steps: int
    bound: Any  # that the median must reach; or a peer's case, whose range it must reach
    settings: Any = None  # None for the preset
    control: bool = False  # the median must not pass the bound
    episodes: int = 20
    policy: str = "MlpPolicy"
    measure: Any = mean_return
    average: Any = median
    library: str = "canter"


CUE = {"n_envs": 8, "n_steps": 64, "batch_size": 128, "n_epochs": 4, "learning_rate": 3e-3}
CATCH = {
    "frame_stack": 4,
    "buffer_size": 10_000,
    "learning_starts": 500,
    "learning_rate": "lin_5e-4",
    "gamma": 0.9,
    "n_steps": 3,
    "target_update_interval": 200,
    "exploration_fraction": 0.5,
    "dueling": True,
}
BITS = {
    "n_envs": 8,
    "train_freq": 8,
    "gradient_steps": 8,
    "batch_size": 128,
    "learning_rate": "lin_2e-3",
    "learning_starts": 1_000,
    "gamma": 0.9,
    "target_update_interval": 1_000,
    "exploration_final_eps": 0.1,
    "dueling": True,
    "policy_kwargs": {"net_arch": [256]},
}
CHAIN = {
    "learning_rate": 1e-3,
    "train_freq": 49,
    "gradient_steps": 12,
    "target_update_interval": 100,
    "policy_kwargs": {"net_arch": [16, 16], "layer_norm": True},
}
APEX_CUE = {
    "workers": 2,
    "n_envs": 8,
    "train_freq": 22,
    "gradient_steps": 4,
    "batch_size": 32,
    "learning_rate": "lin_3e-3",
    "target_update_interval": 500,
}
R2D2_CUE = {  # shorter than an episode, so that the cue must come through the stored state
    **APEX_CUE,
    "sequence_length": 8,
    "burn_in": 2,
    "policy_kwargs": {"lstm_hidden_size": 32, "net_arch": []},
}
# The actors get new weights at every fifth update only, and run ahead by up to eight.
LAGGING = {"preset": "auto", "workers": 2, "publish_interval": 5, "max_policy_lag": 8}
SPREAD = {
    "n_envs": 4,
    "n_steps": 100,
    "batch_size": 300,
    "n_epochs": 8,
    "gamma": 0.9,
    "gae_lambda": 0.8,
    "learning_rate": "lin_2e-3",
    "normalize": True,
}
TICTACTOE = {
    "n_envs": 16,
    "n_steps": 64,
    "batch_size": 256,
    "n_epochs": 4,
    "ent_coef": 0.1,
    "learning_rate": "lin_3e-3",
    "policy_kwargs": {"net_arch": [128, 128], "activation_fn": "relu"},
}
CONVENTIONS = {
    "n_steps": 32,
    "batch_size": 32,
    "n_epochs": 4,
    "learning_rate": 2e-3,
    "ent_coef": 0.05,
}
PARTNERS = {**CONVENTIONS, "partners": 4, "marginal_coef": 0.5}

# A coin is right in over 60% of 20 episodes one time in eight, so the tasks that count successes
# play 200.
_cue = Case("PPO", Cue, 100_000, 0.95, CUE, episodes=200)
_catch = Case("DQN", Catch, 6_000, 0.9, CATCH, episodes=200, policy="CnnPolicy")
_bits = Case("DQN", BitFlip, 100_000, 0.9, BITS, False, 200, "MultiInputPolicy", share_solved)
_chain = Case("DQN", Chain, 50_000, 0.8, CHAIN, episodes=1, measure=found_far_end, average=fmean)
_partners = Case(
    "PartnerPPO", Conventions, 30_000, 0.9, PARTNERS, False, 200, measure=worst_partner
)
_cheetah = Case("SAC", "HalfCheetah-v5", 100_000, "sbx-sac-halfcheetah")
CASES = {
    "ppo-cartpole": Case("PPO", "CartPole-v1", 100_000, 475),
    "ppo-pendulum": Case("PPO", "Pendulum-v1", 100_000, -200),
    "a2c-cartpole": Case("A2C", "CartPole-v1", 500_000, 450),
    "recurrent-ppo-cue": _cue._replace(
        policy="MlpLstmPolicy", settings={**CUE, "policy_kwargs": {"lstm_hidden_size": 32}}
    ),
    "feed-forward-ppo-cue": _cue._replace(bound=0.6, control=True),
    "dqn-cartpole": Case("DQN", "CartPole-v1", 50_000, 450),
    "dqn-mountaincar": Case("DQN", "MountainCar-v0", 120_000, -130),
    "sac-pendulum": Case("SAC", "Pendulum-v1", 20_000, -200),
    "td3-pendulum": Case("TD3", "Pendulum-v1", 20_000, -200),
    "ddpg-pendulum": Case("DDPG", "Pendulum-v1", 20_000, -200),
    "sac-halfcheetah": _cheetah,
    "sbx-sac-halfcheetah": _cheetah._replace(bound=None, library="sbx"),
    "discrete-sac-cartpole": Case("SAC", "CartPole-v1", 100_000, 400),
    "dqn-catch": _catch,
    "untrained-catch": _catch._replace(steps=0, bound=0.35, control=True),
    "her-bits": _bits._replace(settings={**BITS, "replay_buffer_class": canter.HerReplayBuffer}),
    "no-her-bits": _bits._replace(bound=0.05, control=True),
    "parameter-noise-chain": _chain._replace(
        settings={**CHAIN, "param_noise": True, "exploration_schedule": 0}
    ),
    "epsilon-greedy-chain": _chain._replace(bound=0.2, control=True),
    "apex-cartpole": Case("ApeX", "CartPole-v1", 250_000, 400, {"preset": "auto", "workers": 2}),
    "r2d2-cue": _cue._replace(algorithm="R2D2", steps=40_000, policy="auto", settings=R2D2_CUE),
    "apex-cue": _cue._replace(
        algorithm="ApeX", steps=40_000, settings=APEX_CUE, bound=0.6, control=True
    ),
    "impala-cartpole": Case("IMPALA", "CartPole-v1", 500_000, 400, LAGGING),
    "appo-cartpole": Case("APPO", "CartPole-v1", 500_000, 400, LAGGING),
    "ppo-spread": Case(
        "PPO",
        "mpe2.simple_spread_v4:parallel_env",
        100_000,
        4,
        SPREAD,
        False,
        100,
        measure=lead_over_random,
    ),
    "ppo-tictactoe": Case(
        "PPO",
        "pettingzoo.classic.tictactoe.tictactoe:env",
        150_000,
        0.05,
        TICTACTOE,
        True,
        1000,
        "auto",
        share_lost,
    ),
    "partner-ppo": _partners,
    "partner-blind-ppo": Case("PPO", Conventions, 30_000, 0.55, CONVENTIONS, True, 2000),
    "new-partner": _partners._replace(bound=0.99, control=True, measure=adapting_over_scratch),
}


def make_model(case, seed):
    if case.library == "canter":
        settings = case.settings or {"preset": "auto"}
        return getattr(canter, case.algorithm)(case.policy, case.env, seed=seed, **settings)
    settings = find_preset(case.algorithm, case.env).settings
    work = {"algorithm": case.algorithm, "env": case.env, "n_envs": settings.pop("n_envs", 1)}
    return make_peer(importlib.import_module(case.library), {**work, "settings": settings}, seed)


def verdict(case, middle, cases):
    if case.bound is None:
        return ""
    bound = case.bound
    if isinstance(bound, str):
        if bound not in cases:
            return f"needs {bound}"
        bound = round(min(run["score"] for run in cases[bound]["runs"]))
    met = middle <= bound if case.control else middle >= bound
    return f"{'at most' if case.control else 'at least'} {bound:,}{'' if met else ', MISSED'}"


def number(value):
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.3g}"


def report(cases):
    rows = []
    for name in filter(cases.__contains__, CASES):
        case, scores = CASES[name], [run["score"] for run in cases[name]["runs"]]
        middle, spread = case.average(scores), f"{number(min(scores))} to {number(max(scores))}"
        rows.append([name, f"{case.steps:,}", number(middle), spread, verdict(case, middle, cases)])
    return table(["case", "steps", "score", "range", "target"], rows)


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
            case = CASES[name]
            model = make_model(case, seed)
            score = case.measure(model, case, seed)
            if case.library == "canter":
                model.close()
            results.add(name, {"seed": seed, "score": score})
    print(report(results.cases))


if __name__ == "__main__":
    main()
