"""`canter eval`."""

import argparse
import contextlib
import json
import sys

from canter.api.algorithms import load
from canter.api.evaluation import evaluate_policy
from canter.cli.saved_env import saved_env
from canter.cli.values import parse_value
from canter.core.settings import whole


def run(arguments: argparse.Namespace) -> None:
    episodes = whole(1)("--episodes", parse_value(arguments.episodes))
    seed = whole(0)("--seed", parse_value(arguments.seed))
    # Whatever an environment prints must not end up inside the JSON.
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        model = load(arguments.model)
        env = arguments.env or saved_env(model._env_id, "eval", arguments.model, "--env")
        mean, std = evaluate_policy(model, env, episodes, seed=seed)
    if arguments.json:
        print(json.dumps({"mean_return": mean, "std_return": std, "episodes": episodes}))
    else:
        print(f"Mean return {mean:,.2f} +/- {std:,.2f} over {episodes} episodes.")
