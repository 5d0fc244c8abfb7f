"""Small models, and comparisons between them."""

import numpy as np

import canter
from canter.api.algorithms import ALGORITHMS

# Settings that make an iteration of 16 steps. The contract suite runs over all of these.
SMALL = {"PPO": {"n_steps": 16, "batch_size": 8, "n_epochs": 2}, "A2C": {"n_steps": 16}}
assert SMALL.keys() == ALGORITHMS.keys(), "list every algorithm here"


def small(env="CartPole-v1", algorithm="PPO", policy="MlpPolicy", **settings):
    return getattr(canter, algorithm)(policy, env, **{"seed": 0, **SMALL[algorithm], **settings})


def weights(model):
    return np.concatenate([x.ravel() for x in model.get_parameters()["policy"].values()])


def same_weights(one, other):
    return weights(one).tobytes() == weights(other).tobytes()


def stop_at(step):
    return lambda locals_, _: locals_["self"].num_timesteps != step


def first_rollout(model):
    """Collect one rollout and return it as a chunk, with the model not yet updated."""
    trainer = model._trainer
    trainer.progress.budget = trainer.progress.steps + 1
    trainer.attach(model._envs, replay=True)
    next(event for event in trainer.run(watch_steps=False) if event.name == "COLLECTED")
    return trainer.collector.chunk
