"""`canter eval`."""

import argparse
import contextlib
import json
import sys

from canter.api.algorithms import load
from canter.api.evaluation import evaluate_policy
from canter.cli.values import command_line, parse_value
from canter.core.errors import SettingError
from canter.core.settings import whole


def run(arguments: argparse.Namespace) -> None:
    episodes = whole(1)("--episodes", parse_value(arguments.episodes))
    seed = whole(0)("--seed", parse_value(arguments.seed))
    # Whatever an environment prints must not end up inside the JSON.
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        model = load(arguments.model)
        env = arguments.env or _saved_env(arguments.model, model._env_id)
        mean, std = evaluate_policy(model, env, episodes, seed=seed)
    if arguments.json:
        print(json.dumps({"mean_return": mean, "std_return": std, "episodes": episodes}))
    else:
        print(f"Mean return {mean:,.2f} +/- {std:,.2f} over {episodes} episodes.")


def _saved_env(path: str, env_id: str | None) -> str:
    if env_id is None:
        raise SettingError(
            "This model learnt on an environment that no id describes. Register it, and name it "
            "with --env module:Id."
        )
    if ":" in env_id:
        raise SettingError(
            "This model's environment needs a module, and Canter imports none on a file's word. "
            f"If you trust it, name it: {command_line('canter', 'eval', path, '--env', env_id)}"
        )
    return env_id
