"""Parsing the command line. Nothing heavy is imported until a command runs."""

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import canter
from canter.cli.failures import report
from canter.core.errors import CanterWarning, nearest

_COMMANDS = {"train": "canter.cli.train", "eval": "canter.cli.evaluate"}
_ENV_HELP = "a Gymnasium id, or module:Id to import the module that registers it"


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviations, which a later flag could make ambiguous."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)

    def refuse(self, word: str, known: Sequence[str]) -> NoReturn:
        match = nearest(word.partition("=")[0], known)
        self.error(f"unknown argument {word!r}." + (f" Did you mean {match!r}?" if match else ""))


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="canter", description="Train deep reinforcement-learning agents.")
    parser.add_argument("--version", action="version", version=f"canter {canter.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    train = commands.add_parser(
        "train",
        help="train an agent into a run folder",
        description="Train an agent, with tuned settings where Canter has them for ENV.",
        epilog="example: canter train ppo CartPole-v1 --set learning_rate=lin_1e-3",
    )
    train.add_argument("algorithm", metavar="ALGO", help="ppo, a2c, dqn, sac, td3 or ddpg")
    train.add_argument("env", metavar="ENV", help=_ENV_HELP)
    train.add_argument("--steps", metavar="N", help="the budget (default: the preset's, or 100k)")
    train.add_argument("--seed", metavar="S", help="default: a new one, kept in config.json")
    train.add_argument("--run-dir", metavar="DIR", help="default: a new folder under runs/")
    train.add_argument("--no-preset", action="store_true", help="use the algorithm's defaults")
    train.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="any setting, such as n_envs=4, policy=MlpLstmPolicy or policy_kwargs.net_arch=[32]",
    )

    score = commands.add_parser(
        "eval", help="score a saved agent", description="Score an agent's deterministic policy."
    )
    score.add_argument("model", metavar="MODEL", help="a saved model or a run folder")
    score.add_argument("--env", metavar="ENV", help=f"{_ENV_HELP} (default: the one it learnt on)")
    score.add_argument("--episodes", metavar="N", default="10", help="default: 10")
    score.add_argument("--seed", metavar="S", default="0", help="of the episodes (default: 0)")
    score.add_argument("--json", action="store_true", help="print one JSON object")
    return parser, {"train": train, "eval": score}


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser, commands = _parsers()
    if words and not words[0].startswith("-") and words[0] not in commands:
        parser.refuse(words[0], list(commands))
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        command = commands[arguments.command]
        command.refuse(unknown[0], list(command._option_string_actions))
    return arguments


def _load(module: str) -> Any:
    """Imports make many objects that live to the end. Collecting among them is time lost."""
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 2 bad input, 130 interrupted, 1 anything else."""
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    if ":" in (arguments.env or ""):
        sys.path.insert(0, os.getcwd())  # as `python -m` does, so that the user's module is found
    with warnings.catch_warnings():
        show = warnings.showwarning

        def show_plainly(message: Any, category: type[Warning], *rest: Any) -> None:
            if issubclass(category, CanterWarning):
                print(f"canter: warning: {message}", file=sys.stderr)
            else:
                show(message, category, *rest)

        warnings.showwarning = show_plainly  # type: ignore[assignment]
        try:
            _load(_COMMANDS[arguments.command]).run(arguments)
        except (Exception, KeyboardInterrupt) as error:
            return report(error)
    return 0
