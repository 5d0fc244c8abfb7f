"""`canter eval`."""

import argparse
import contextlib
import json
import sys

import numpy as np

from canter.api.episodes import Play, check_rewards, open_for, play
from canter.cli.saved import saved_env, saved_model
from canter.cli.values import parse_value
from canter.core.settings import whole
from canter.report.episodes import returns_by_name


def run(arguments: argparse.Namespace) -> None:
    episodes = whole(1)("--episodes", parse_value(arguments.episodes))
    seed = whole(0)("--seed", parse_value(arguments.seed))
    # Whatever an environment prints must not end up inside the JSON.
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        model = saved_model(arguments)
        env = arguments.env or saved_env(model._env_id, "eval", arguments.model, "--env")
        with contextlib.closing(open_for(model, env)) as envs:
            check_rewards(envs)
            played = play(model, envs, Play(episodes, seed=seed))
    returns, parts = [episode.reward for episode in played], returns_by_name(played)
    mean, std = float(np.mean(returns)), float(np.std(returns))
    means = {str(name): float(np.mean(own)) for name, own in parts.items()}
    if arguments.json:
        more = {"agents" if envs.traits.roster else "partners": means} if means else {}
        print(json.dumps({"mean_return": mean, "std_return": std, "episodes": episodes, **more}))
    else:
        print(f"Mean return {mean:,.2f} +/- {std:,.2f} over {episodes} episodes.")
        for name, own in means.items():
            print(f"  {name}: {own:,.2f}")
