"""Recording exactly N episodes into a folder."""

import contextlib
import inspect
import re
from pathlib import Path
from typing import Any

from canter.api.collecting import Collector, Trajectory
from canter.core.errors import FolderTakenError
from canter.core.records import Progress
from canter.core.settings import flag, refuse_unknown
from canter.envs.make import describing_id
from canter.report.episodes import RecentEpisodes
from canter.report.recording import Recording, check_minari
from canter.run.folder import check_path
from canter.run.signals import Interruption


def rollout(
    policy: Any,
    env: Any = None,
    *,
    episodes: int,
    out: Any,
    deterministic: Any = True,
    epsilon: Any = 0.0,
    progress_bar: bool = False,
    seed: int | None = 0,
    **settings: Any,
) -> dict[str, Any]:
    """Play `episodes` episodes, write them into the folder `out`, and return their statistics.

    The arguments and `settings` are those of `Collector` and its `start`. After Ctrl-C or an error,
    the folder holds the episodes that had ended.
    """
    folder, show = Path(check_path("out", out)).absolute(), flag("progress_bar", progress_bar)
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise FolderTakenError(f"{folder} is not an empty folder. Choose another for the episodes.")
    known = (*inspect.signature(rollout).parameters, *inspect.signature(Collector).parameters)
    refuse_unknown(settings, (name for name in known if name != "settings"), "rollout")
    check_minari()
    with Collector(policy, env, seed=seed, **settings) as collector:
        orders = collector._orders(episodes, None, deterministic, epsilon)
        envs, source = collector._playing.envs, collector._source
        name = re.sub(r"[^\w-]", "-", envs.name)
        about = {"env": describing_id(source) or envs.name, "seed": collector.seed}
        recording = Recording(folder, name, envs.observations.space, envs.actions.space, about)
        progress, recent = Progress(budget=int(episodes)), RecentEpisodes(100, {})
        ended: dict[int, tuple[Trajectory, Any]] = {}  # and not yet written

        def write(numbers: list[int]) -> None:
            with Interruption(lambda: None, terminate=False):
                recording.add([ended.pop(number) for number in numbers])

        try:
            with _bar(progress, recent) if show else contextlib.nullcontext():
                for played in filter(None, collector._playing.results(orders)):
                    ended[played.number] = collector._trajectory(played), played.episode
                    progress.steps += 1
                    recent.extend([played.episode])
                    collector._note_cuts([played])
                    ready = recording.episodes
                    while ready in ended:
                        ready += 1
                    if ready > recording.episodes:
                        write(list(range(recording.episodes, ready)))
        except BaseException as error:
            write(sorted(ended))
            error.add_note(f"The {recording.episodes:,} episodes that had ended are in {folder}.")
            raise
        finally:
            with Interruption(lambda: None, terminate=False):
                statistics = recording.finish()
    return statistics


def _bar(progress: Progress, recent: RecentEpisodes) -> Any:
    from canter.report.progress_bar import progress_bar

    return progress_bar(progress, recent, "episodes")
