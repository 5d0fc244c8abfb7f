"""Parsing the command line. Nothing heavy is imported until a command runs."""

import argparse
import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import canter
from canter.cli.failures import report
from canter.core.errors import CanterWarning, Terminated, nearest

_COMMANDS = {
    "train": "canter.cli.train",
    "resume": "canter.cli.resume",
    "eval": "canter.cli.evaluate",
    "rollout": "canter.cli.rollout",
    "report": "canter.cli.report",
    "video": "canter.cli.video",
    "export": "canter.cli.export",
}
_MODEL_HELP = "a saved model or a run folder"
_STATISTICS_HELP = "the statistics of the VecNormalize that an SB3 model learnt under"
_BACKEND_HELP = "process (the default), or ray: the cluster in RAY_ADDRESS, or a local one"
_ENV_HELP = (
    "a Gymnasium id, or module:Id to import the module that registers it, or module:function"
)


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviations, which a later flag could make ambiguous."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)

    def refuse(self, word: str, known: Sequence[str]) -> NoReturn:
        match = nearest(word.partition("=")[0], known)
        self.error(f"unknown argument {word!r}." + (f" Did you mean {match!r}?" if match else ""))


class _Once(argparse.Action):
    """For a flag whose first value would otherwise be dropped in silence."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{flag} is given twice. Keep one.")
        setattr(namespace, self.dest, value)


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="canter", description="Train deep reinforcement-learning agents.")
    parser.add_argument("--version", action="version", version=f"canter {canter.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for add in (
        _add_train,
        _add_resume,
        _add_eval,
        _add_rollout,
        _add_report,
        _add_video,
        _add_export,
    ):
        add(commands.add_parser)
    return parser, dict(commands.choices)


def _add_train(new: Callable[..., _Parser]) -> None:
    add = new(
        "train",
        help="train an agent into a run folder",
        description="Train an agent, with tuned settings where Canter has them for ENV.",
        epilog="example: canter train ppo CartPole-v1 --set learning_rate=lin_1e-3",
    ).add_argument
    add("algorithm", nargs="?", metavar="ALGO", help="such as ppo, dqn, sac or appo")
    add("env", nargs="?", metavar="ENV", help=_ENV_HELP)
    add("--steps", metavar="N", help="the budget (default: the preset's, or 100k)")
    add("--seed", metavar="S", help="default: a new one, kept in config.json")
    add("--seeds", metavar="S,S,...", help="one run for each, in turn, into DIR/seed-S")
    add("--run-dir", metavar="DIR", help="default: a new folder under runs/")
    add("--workers", metavar="N", help="processes that step the environments (default: 0)")
    add("--backend", metavar="NAME", help=_BACKEND_HELP)
    add("--eval-freq", metavar="N", help="score the agent every N steps")
    add("--eval-episodes", dest="n_eval_episodes", metavar="N", help="for each score (default: 5)")
    add("--eval-workers", metavar="N", help="score on N further workers, while training goes on")
    add("--max-seconds", metavar="S", help="stop a run after this long")
    add("--no-preset", action="store_true", help="use the algorithm's defaults")
    add(
        "--config",
        action=_Once,
        metavar="FILE",
        help="settings in YAML, TOML or JSON; a run's config.json repeats it, with no ALGO or ENV",
    )
    add(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="any setting, such as n_envs=4, policy=MlpLstmPolicy or policy_kwargs.net_arch=[32]",
    )


def _add_resume(new: Callable[..., _Parser]) -> None:
    add = new(
        "resume",
        help="finish an interrupted run",
        description="Finish an interrupted run to its original budget.",
    ).add_argument
    add("run_dir", metavar="RUN_DIR", help="the run's folder")
    add("--env", metavar="ENV", help=f"{_ENV_HELP} (default: the one it learnt on)")


def _add_eval(new: Callable[..., _Parser]) -> None:
    parser = new(
        "eval", help="score a saved agent", description="Score an agent's deterministic policy."
    )
    _add_playing(parser, episodes=10)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _add_rollout(new: Callable[..., _Parser]) -> None:
    add = new(
        "rollout",
        help="record episodes",
        description="Record episodes as a Minari data set, with their infos and statistics.",
    ).add_argument
    add("model", metavar="MODEL", help=f"{_MODEL_HELP}; or random; or module:function")
    add("--episodes", metavar="N", required=True, help="exactly so many")
    add("--out", metavar="DIR", required=True, help="a new or empty folder")
    add("--env", metavar="ENV", help=f"{_ENV_HELP} (default: the one it learnt on)")
    add("--seed", metavar="S", help="of the episodes (default: 0)")
    add("--workers", metavar="N", help="processes that play them (default: 0)")
    add("--backend", metavar="NAME", default="process", help=_BACKEND_HELP)
    add("--vec-normalize", metavar="FILE", help=_STATISTICS_HELP)
    add("--stochastic", action="store_true", help="sample a model's actions")
    add("--epsilon", metavar="E", help="the share of random actions (default: 0)")
    add("--max-episode-steps", metavar="N", help="cut an episode here")
    add("--step-timeout", metavar="S", help="stop if a step in a worker takes longer")


def _add_report(new: Callable[..., _Parser]) -> None:
    add = new(
        "report",
        help="draw runs on one HTML page",
        description="Write one self-contained page of curves, losses, times and settings.",
    ).add_argument
    add("run_dirs", nargs="+", metavar="RUN_DIR", help="a run folder, or a folder of them")
    add("--out", metavar="FILE", default="report.html", help="default: report.html")


def _add_video(new: Callable[..., _Parser]) -> None:
    parser = new(
        "video", help="film a saved agent", description="Film an agent's deterministic policy."
    )
    add = parser.add_argument
    add("--out", metavar="FILE", required=True, help="a .gif or an .mp4")
    _add_playing(parser, episodes=1)
    add("--max-steps", metavar="N", default="2000", help="over all episodes (default: 2000)")
    add("--fps", metavar="F", help="steps a second (default: the environment's render_fps)")


def _add_export(new: Callable[..., _Parser]) -> None:
    add = new(
        "export",
        help="write a saved agent as ONNX",
        description="Write an agent's deterministic policy as ONNX.",
    ).add_argument
    add("model", metavar="MODEL", help=_MODEL_HELP)
    add("--vec-normalize", metavar="FILE", help=_STATISTICS_HELP)
    add("--out", metavar="FILE.onnx", required=True, help="the file to write")
    add("--agent", metavar="NAME", help="whose policy, in a model that has several")
    add("--partner", metavar="NAME", help="for a PartnerPPO model")


def _add_playing(parser: _Parser, episodes: int) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL_HELP)
    add("--vec-normalize", metavar="FILE", help=_STATISTICS_HELP)
    add("--env", metavar="ENV", help=f"{_ENV_HELP} (default: the one it learnt on)")
    add("--episodes", metavar="N", default=str(episodes), help=f"default: {episodes}")
    add("--seed", metavar="S", default="0", help="of the episodes (default: 0)")


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser, commands = _parsers()
    if not words or words[0] not in commands:
        if not words or words[0].startswith("-"):
            parser.parse_args(words)  # prints the help, the version or an error, and exits
        parser.refuse(words[0], list(commands))
    # Intermixed, so that a flag may stand between ALGO and ENV though both can be left out.
    command, start = commands[words[0]], argparse.Namespace(command=words[0])
    arguments, unknown = command.parse_known_intermixed_args(words[1:], start)
    if unknown:
        flags = [word for word in unknown if word.startswith("-")]
        command.refuse((flags or unknown)[0], list(command._option_string_actions))
    return arguments


def _load(module: str) -> Any:
    found = canter._imported(module)
    gc.freeze()  # so that no later collection goes through all that was imported
    return found


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 2 bad input, 130 interrupted, 1 anything else."""
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    if ":" in (getattr(arguments, "env", None) or ""):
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
        except (Exception, KeyboardInterrupt, Terminated) as error:
            return report(error)
    return 0
