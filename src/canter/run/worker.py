"""What runs in a worker: some of the slots, and the same collector as inline.

It loads JAX only for a policy that NumPy cannot run.
"""

import contextlib
import pickle
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium

from canter.core.records import Arrays, Chunk, Collect, Episode, Noise, Params, Progress, State
from canter.envs.copies import Copies
from canter.envs.make import Recipe, make_copies
from canter.envs.reach import reach_or_error
from canter.envs.slots import Traits
from canter.run.collector import Collector, Watch
from canter.run.scripts import random_script


class Needs(NamedTuple):
    """What a collector asks of a policy, apart from its forward pass."""

    noise: tuple[Noise, ...]
    input_dtypes: tuple[Any, ...]
    state: Arrays

    def initial_state(self, slots: int) -> Arrays:
        return self.state


class InNumpy(NamedTuple):
    """A `Forward` that needs no JAX."""

    lowered: Callable[..., Callable[..., Arrays]]
    results: Arrays

    def bind(self, params: Params) -> Callable[..., Arrays]:
        return self.lowered(*params.flat())


def compiled(portable: Any, params: Params, inputs: tuple) -> Any:
    """A `Forward` here, from what `Forward.portable` gave."""
    if hasattr(portable, "bind"):
        return portable
    from canter.run import runtime
    from canter.run.forward import Forward

    runtime.configure()
    return Forward(portable.act, params, inputs, runtime.find_devices("cpu")[0])


def register(specs: list[bytes]) -> None:
    """The environments that the user's script registered."""
    for spec in specs:
        with contextlib.suppress(Exception):
            gymnasium.registry.setdefault((found := pickle.loads(spec)).id, found)


class Collected(NamedTuple):
    chunk: Chunk
    episodes: list[tuple[int, Episode]]  # with the row that each ended in
    seconds: float  # in the environments


class _Watched(Copies):
    """Shows the run which environment it is waiting for."""

    pulse: Any

    def _timed(self, call: Callable[..., Any], slot: int, *arguments: Any) -> Any:
        self.pulse[0], self.pulse[1] = self.first_slot + slot, time.monotonic()
        try:
            return call(slot, *arguments)
        finally:
            self.pulse[1] = 0

    def _begin(self, slot: int, seed: Any = None, same_game: bool = False) -> Any:
        return self._timed(super()._begin, slot, seed, same_game)

    def _advance(self, slot: int, action: Arrays) -> Any:
        return self._timed(super()._advance, slot, action)


class Worker:
    """The run calls these methods by name."""

    def __init__(self, pulse: Any) -> None:
        self._pulse = pulse
        self.envs: Any = None

    def open(
        self, source: Any, recipe: Recipe, first_slot: int, all_slots: int, specs: list[bytes]
    ) -> Traits:
        register(specs)
        self.envs = envs = _Watched(make_copies(source, recipe, recipe.n_envs or 1), owned=True)
        envs.pulse, envs.first_slot, envs.all_slots = self._pulse, first_slot, all_slots
        return envs.traits

    def begin(self, options: State, needs: Any, seed: int, path: tuple[int, ...]) -> Chunk:
        envs, make_script = self.envs, options["make_script"]
        envs.use_masking, envs.final_masks = options["use_masking"], options["final_masks"]
        envs.info_keys = options["info_keys"]
        self._script = (make_script or random_script)(envs)
        self._collector = Collector(envs, needs, seed, path, self._compile)
        return self._collector.chunk

    def act_with(self, forward: Any) -> None:
        """An `InNumpy`, or the policy itself."""
        self._forward = forward

    def _compile(self, params: Params, inputs: tuple) -> Any:
        return compiled(self._forward, params, inputs)

    def hold(self, params: Params) -> None:
        self._params = params

    def collect(self, job: Collect, progress: Progress) -> Collected:
        collector, envs, watch, ended = self._collector, self.envs, Watch(), []
        watch.wake_at, envs.finished = 0, []
        for _ in collector.fill(job, self._params, progress, self._script, watch):
            while envs.finished:
                ended.append((collector.filled - 1, envs.finished.pop(0)))
        return Collected(
            collector.taken()._replace(params=None), ended, watch.seconds["environment"]
        )

    def get_state(self) -> State:
        return self._collector.get_state()

    def set_state(self, state: State) -> bool:
        return self._collector.set_state(state)

    def tell(self, progress: float, mean_return: float | None) -> None:
        self.envs.tell(progress, mean_return)

    def statistics(self) -> Any:
        return self.envs.statistics()

    def reach(self, slot: int, *how: Any) -> tuple:
        return reach_or_error(self.envs.envs[slot - self.envs.first_slot], *how)

    def has_method(self, name: str) -> bool:
        return self.envs.find_method(name) is not None

    def call_method(self, name: str, arguments: tuple) -> Any:
        return self.envs.find_method(name)(*arguments)

    def close(self) -> None:
        if self.envs:
            self.envs.close()
