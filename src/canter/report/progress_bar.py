"""The live progress bar. It reads the counters from its own thread, so a step pays nothing."""

import contextlib
import datetime
import threading
import time
from collections import deque
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from canter.core.records import Progress
from canter.report.episodes import RecentEpisodes

_SPEED_WINDOW = 20.0  # seconds
_LINE_INTERVAL = 10.0  # seconds between lines where the output is no terminal


class _Status:
    def __init__(self, progress: Progress, episodes: RecentEpisodes, unit: str) -> None:
        self._unit = unit
        self._progress, self._episodes, self._start = progress, episodes, progress.steps
        self._marks = deque([(time.monotonic(), progress.steps)])

    def text(self) -> str:
        now, steps, budget = time.monotonic(), self._progress.steps, self._progress.budget
        if steps != self._marks[-1][1]:
            self._marks.append((now, steps))
        while len(self._marks) > 2 and now - self._marks[1][0] > _SPEED_WINDOW:
            self._marks.popleft()
        then, before = self._marks[0]
        speed = (steps - before) / max(now - then, 1e-9)
        left = datetime.timedelta(seconds=round(max(budget - steps, 0) / speed)) if speed else "?"
        mean = self._episodes.summary().get("rollout/ep_rew_mean")
        rate = f"{speed:,.0f}" if speed >= 10 else f"{speed:.2g}"
        score = "-" if mean is None else f"{mean:,.1f}" if abs(mean) >= 10 else f"{mean:.3g}"
        unit = self._unit
        return f"{steps:,}/{budget:,} {unit}  {rate} {unit}/s  {left} left  return {score}"

    def __rich__(self) -> Table:
        total, done = self._progress.budget - self._start, self._progress.steps - self._start
        line = Table.grid(padding=(0, 1), expand=True)
        line.add_column(ratio=1)
        line.add_column(no_wrap=True)
        line.add_row(ProgressBar(total, done), Text(self.text()))
        return line


@contextlib.contextmanager
def progress_bar(
    progress: Progress, episodes: RecentEpisodes, unit: str = "steps"
) -> Iterator[None]:
    """A bar on a terminal or in a notebook; elsewhere, a plain line now and then."""
    console, status = Console(stderr=True), _Status(progress, episodes, unit)
    if console.is_jupyter or (console.is_terminal and not console.is_dumb_terminal):
        # Prints go above the bar, unless the user has sent them elsewhere.
        shared = console.is_jupyter or Console().is_terminal
        with Live(status, console=console, refresh_per_second=4, redirect_stdout=shared):
            yield
        return
    done = threading.Event()

    def report() -> None:
        while not done.wait(_LINE_INTERVAL):
            console.out(status.text(), highlight=False)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        console.out(status.text(), highlight=False)
