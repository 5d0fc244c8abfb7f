"""Slots spread over worker processes, which are restarted when they fail."""

import contextlib
import dataclasses
import itertools
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.connection import wait
from typing import Any

import cloudpickle
import gymnasium

from canter.core.errors import CanterError, SettingError, WorkerError, warn
from canter.envs.make import Recipe, find_spec, is_instance
from canter.envs.slots import Slots
from canter.run.process import Process

STALL_SECONDS = 60.0  # with no step_timeout, a step this long gets a notice
_CLOSING_SECONDS = 5.0

Call = tuple[str, tuple]  # a method of `Worker`, and its arguments


class Workers(Slots):
    def __init__(
        self, source: Any, recipe: Recipe, count: int, step_timeout: float | None, max_restarts: int
    ) -> None:
        slots = recipe.n_envs or count
        _check(source, slots, count)
        ends = [slots * index // count for index in range(count + 1)]
        self.shares = list(itertools.starmap(range, itertools.pairwise(ends)))
        self._step_timeout, self._max_restarts = step_timeout, max_restarts
        self.restarts, self._allowed = 0, max_restarts
        specs = [] if isinstance(source, str) and ":" in source else _registered()
        self._opening: list[Call] = [
            ("open", (source, dataclasses.replace(recipe, n_envs=len(x)), x.start, specs))
            for x in self.shares
        ]
        self.revive: Callable[[int], list[Call]] = lambda _: []  # readies a restarted worker
        self.make_script: Any = None  # from a worker's `Envs` to its prefill
        self.infos: Any = None  # of the step that a callback is being shown
        self._told: list[Call] = []
        self._processes: dict[int, Process] = {}
        self._close = weakref.finalize(self, _end_all, self._processes, os.getpid())
        try:
            self._open(slots)
        except BaseException:
            self.close()
            raise

    def _open(self, slots: int) -> None:
        found, failures = self._round({i: [call] for i, call in enumerate(self._opening)})
        for index, failure in failures.items():
            raise WorkerError(f"Worker {index} could not make its environment. It {failure}")
        super().__init__(found[0], slots)
        for traits in found.values():
            self.check_like(traits)

    def ask(self, call: Callable[[int], Call], workers: Iterable[int] | None = None) -> list[Any]:
        """Each worker's answer. One that fails is restarted, and asked again."""
        asked = list(range(len(self.shares)) if workers is None else workers)
        answers: dict[int, Any] = {}
        while left := [index for index in asked if index not in answers]:
            found, failures = self._round({i: [*self._readying(i), call(i)] for i in left})
            answers |= found
            for index, failure in failures.items():
                self._count_failure(index, failure)
        return [answers[index] for index in asked]

    def _readying(self, index: int) -> list[Call]:
        if index in self._processes:
            return []
        return [self._opening[index], *self._told, *self.revive(index)]

    def _count_failure(self, index: int, failure: str) -> None:
        who = f"Worker {index} of {self.name}"
        if self.restarts >= self._allowed:
            self._allowed = self.restarts + self._max_restarts  # for a later learn
            raise WorkerError(
                f"The run stops, having used max_restarts={self._max_restarts}. {who} {failure}"
            )
        self.restarts += 1
        warn(f"{who} restarts with a new seed, and its episodes count as truncated. It {failure}")

    def _round(self, requests: dict[int, list[Call]]) -> tuple[dict[int, Any], dict[int, str]]:
        """The answers, and what befell the others. Those are ended, as is any left in mid-call."""
        answers: dict[int, Any] = {}
        failures: dict[int, str] = {}
        notices: list[str] = []
        try:
            for index in requests.keys() - self._processes.keys():
                self._processes[index] = Process()
            for index, calls in requests.items():
                self._send(index, calls)
            stalled: set[tuple[float, float]] = set()
            while busy := [i for i in requests if i not in answers and i not in failures]:
                ready = wait([self._processes[i].channel.connection for i in busy], 0.1)
                for index in busy:
                    process = self._processes[index]
                    if process.channel.connection in ready:
                        answer, failure, said = _receive(process)
                        notices += said
                    elif not (failure := self._stuck(process, stalled, idle=not ready)):
                        continue
                    if failure:
                        failures[index] = failure
                    else:
                        answers[index] = answer
        finally:
            for index in self._processes.keys() & requests.keys() - answers.keys():
                self._processes.pop(index).end()
        for notice in dict.fromkeys(notices):
            warn(notice)
        return answers, failures

    def _send(self, index: int, calls: list[Call]) -> None:
        try:
            self._processes[index].channel.send(calls)
        except ConnectionError:
            pass  # it has died, which the wait for its answer will show
        except Exception as error:
            raise SettingError(
                f"The environment, a wrapper, the prefill or the policy cannot be sent to a worker "
                f"({type(error).__name__}: {error}). Let your function make what it needs itself, "
                "and not refer to an open file, a lock or a running simulator."
            ) from None

    def _stuck(self, process: Process, stalled: set[tuple[float, float]], idle: bool) -> str | None:
        if idle and (fate := process.fate()):  # a child of its own may hold the socket open
            return f"{fate}."
        slot, since = process.channel.pulse[:2]
        waited = time.monotonic() - since if since else 0
        if self._step_timeout and waited > self._step_timeout:
            return f"hung in slot {slot:.0f} for over step_timeout={self._step_timeout:g} seconds."
        if not self._step_timeout and waited > STALL_SECONDS and (slot, since) not in stalled:
            stalled.add((slot, since))
            warn(
                f"Slot {slot:.0f} has been in one step or reset for {waited:.0f} s. The run waits "
                "for it; step_timeout would restart its worker."
            )
        return None

    def info(self, slot: int) -> dict[str, Any]:
        return dict(self.infos[slot]) if self.infos else {}

    def tell(self, progress: float, mean_return: float | None) -> None:
        self._told = [("tell", (progress, mean_return))]
        self.ask(lambda _: self._told[0])

    def statistics(self) -> list[Any]:
        return self.ask(lambda _: ("statistics", ()), [0])[0]

    def find_method(self, name: str) -> Any:
        if not self.ask(lambda _: ("has_method", (name,)), [0])[0]:
            return None
        return lambda *arguments: self.ask(lambda _: ("call_method", (name, arguments)), [0])[0]

    def close(self) -> None:
        self._close()


def _receive(process: Process) -> tuple[Any, str | None, list[str]]:
    try:
        answer, failure, notices = process.channel.receive()
    except (EOFError, OSError):
        return None, f"{process.fate(wait=1) or 'stopped answering'}.", []
    if isinstance(failure, CanterError):  # bad input, which a restart would only repeat
        raise failure
    return answer, failure and f"raised:\n{failure}", notices


def _end_all(processes: dict[int, Process], owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        for process in processes.values():
            process.channel.connection.close()
        deadline = time.monotonic() + _CLOSING_SECONDS
        while processes:
            processes.popitem()[1].end(max(deadline - time.monotonic(), 0))


def _check(source: Any, slots: int, workers: int) -> None:
    if os.name != "posix":
        raise SettingError("Workers need Linux or macOS. Use workers=0, or WSL.")
    if is_instance(source):
        raise SettingError(
            "Workers make their own environments, and this one is already made. Pass a registered "
            "id or a function that makes one."
        )
    if slots < workers:
        raise SettingError(f"n_envs={slots} leaves some of {workers} workers with nothing to do.")
    if isinstance(source, str):
        find_spec(source)


def _registered() -> list[bytes]:
    """The specs that a new process may lack, each on its own since one may not travel."""
    found = []
    for spec in list(gymnasium.registry.values()):
        entry = spec.entry_point
        if not str(getattr(entry, "__module__", entry)).startswith(("gymnasium.", "ale_py.")):
            with contextlib.suppress(Exception):
                if isinstance(entry, str) and entry.startswith("__main__:"):
                    entry = getattr(sys.modules["__main__"], entry.partition(":")[2])
                found.append(cloudpickle.dumps(dataclasses.replace(spec, entry_point=entry)))
    return found
