"""Tune PPO with Optuna, and prune the trials that fall behind: pip install optuna"""

import argparse

import optuna

import canter
from canter.common.callbacks import BaseCallback, EvalCallback

N_ENVS, EVALUATIONS = 4, 4


class Prune(BaseCallback):
    """Runs after each evaluation, and tells the trial its score."""

    def __init__(self, trial):
        super().__init__()
        self.trial, self.pruned = trial, False

    def _on_step(self):
        self.trial.report(self.parent.last_mean_reward, self.n_calls)
        self.pruned = self.trial.should_prune()
        return not self.pruned


def score(trial, env, steps):
    # These are no part of the compiled code, so trials after the first find it in the cache.
    settings = {
        "learning_rate": trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
        "gae_lambda": trial.suggest_float("gae_lambda", 0.8, 1.0),
        "ent_coef": trial.suggest_float("ent_coef", 1e-6, 0.1, log=True),
    }
    prune, calls = Prune(trial), max(steps // (N_ENVS * EVALUATIONS), 1)
    evaluation = EvalCallback(env, callback_after_eval=prune, eval_freq=calls, verbose=0)
    with canter.PPO("auto", env, n_envs=N_ENVS, n_steps=32, seed=trial.number, **settings) as model:
        model.learn(steps, evaluation)
    if prune.pruned:
        raise optuna.TrialPruned
    return evaluation.last_mean_reward


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--trials", type=int, default=20)
    asked = parser.parse_args(words)
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    study.optimize(
        lambda trial: score(trial, asked.env, asked.steps),
        asked.trials,
        catch=FloatingPointError,  # a trial that diverges fails alone
    )
    print(f"The best trial scored {study.best_value:.1f} with {study.best_params}.")
    return study


if __name__ == "__main__":
    main()
