"""`canter resume`."""

import argparse

from canter.api.resuming import finish
from canter.core.shell import command_line


def run(arguments: argparse.Namespace) -> None:
    model, went_on = finish(arguments.run_dir, arguments.env, {"progress_bar": True})
    model.close()
    steps = f"{model.num_timesteps:,} steps"
    print(f"Trained to {steps}." if went_on else f"This run had already finished, at {steps}.")
    again = ["--env", model._env_id] if model._env_id and ":" in model._env_id else []
    print(f"To score it: {command_line('canter', 'eval', arguments.run_dir, *again)}")
