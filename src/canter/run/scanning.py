"""Collecting in a JAX environment: the policy and a whole chunk's steps as one compiled call.

Listeners are then taken through the chunk, as they are with workers.
"""

import functools
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.core.errors import NonFiniteError
from canter.core.records import Arrays, Chunk, Collect, Observation, Params, Progress, State
from canter.envs.compiled import Compiled, decoded
from canter.envs.values import all_true
from canter.ops.devices import narrowed
from canter.run.collector import Collector, Watch
from canter.run.scripts import Script


def as_inputs(policy: Any, leaves: Arrays) -> Observation:
    return Observation(tuple(x.astype(dtype) for x, dtype in zip(leaves, policy.input_dtypes)))


def rollout(
    envs: Compiled,
    policy: Any,
    shape: tuple,
    params: Params,
    roots: Any,
    tick: Any,
    start: Any,
    noise: Any,
) -> tuple:
    """Pure. What is carried on, and each step's outcome, action, extras and finiteness."""
    steps, hold, layer_ends = shape
    # Cut before the loop and joined in it, the layers are not copied out at every step.
    layers = jnp.split(params.weights, layer_ends)

    def step(carried: tuple, t: Any) -> tuple:
        state, memory, seen, first = carried
        drawn = tuple(x[t if y.held == "step" else t // hold] for x, y in zip(noise, policy.noise))
        joined = params._replace(weights=jnp.concatenate(layers))
        raw, memory, extras = policy.act(joined, memory, as_inputs(policy, seen), first, drawn)
        action = decoded(envs.actions, raw)
        moved = envs.advance(roots, tick + t, state, action)
        seen = tuple(x.astype(y.dtype) for x, y in zip(moved.after_reset, seen))
        carried = moved.state, memory, seen, moved.terminated | moved.truncated
        return carried, (moved._replace(state=()), action, extras, raw)

    scanned: Any = jax.lax.scan(step, start, np.arange(steps, dtype=np.uint32))
    end, (*found, raw) = scanned
    sound = [jnp.isfinite(x).reshape(steps, -1).all(1) for x in raw]
    return end, (*found, functools.reduce(jnp.logical_and, sound))


class Scanner(Collector):
    _envs: Compiled
    _scanned = False  # the open chunk's steps have all been taken

    def fill(
        self, job: Collect, params: Params, progress: Progress, script: Script, watch: Watch
    ) -> Iterator[None]:
        envs = self._envs
        if not self._open:
            scripted = job.scripted_from(progress.steps) > progress.steps
            by_step = scripted or job.episodes or job.appraisal or job.keep_infos
            self._scanned = not (by_step or any(x.held == "episode" for x in self._policy.noise))
            if self._scanned:
                self._begin(job, params)
                envs.steps, started = progress.steps, time.perf_counter()
                self._write(self.chunk, *self._scanned_chunk(job.steps))
                watch.seconds["environment"] += time.perf_counter() - started
        if not self._scanned:
            yield from super().fill(job, params, progress, script, watch)
            return
        steps, envs.steps = len(self.chunk.reward), progress.steps
        while (start := self.filled) < steps:
            unwatched = min(watch.wake_at - envs.steps, steps * envs.count) / envs.count
            self.filled = min(start + max(math.ceil(unwatched), 1), steps)
            envs.count_steps(self.chunk, start, self.filled)
            progress.steps, self.complete = envs.steps, self.full
            if envs.steps >= watch.wake_at:
                yield
        self._open = False

    def _scanned_chunk(self, steps: int) -> tuple:
        envs, noise = self._envs, tuple(self._noise)
        params = self._compiled(self.chunk.params).needed(self.chunk.params)
        given = params, envs.roots, np.uint32(envs.tick), self._start(), noise
        about = envs, self._policy, self._shape(steps, params)
        return envs.pure.kept(about, lambda: jax.jit(functools.partial(rollout, *about)))(*given)

    def _shape(self, steps: int, params: Params) -> tuple:
        """What `rollout` is compiled for."""
        return steps, self._hold, tuple(self._compiled(params).layer_ends)

    def _start(self) -> tuple:
        """What a scan carries from step to step."""
        seen = tuple(narrowed(x[0]) for x in self.chunk.observation.leaves)
        return self._envs.state, self._state, seen, self.chunk.first[0]

    def _write(self, chunk: Chunk, end: tuple, found: tuple) -> None:
        """Check what `rollout` returned, and write it into the chunk."""
        envs, (state, memory, *_) = self._envs, end
        moved, action, extras, sound = jax.tree.map(np.asarray, found)
        self._state = tuple(map(np.asarray, memory))
        if not all_true(sound):
            first = int(sound.argmin())
            if first:  # the environment may have been the first to go wrong
                envs.take(jax.tree.map(lambda x: x[:first], moved), state, chunk, 0)
            raise NonFiniteError(
                f"At step {envs.steps + first * envs.count:,} the policy gave a non-finite action "
                f"for {envs.name}: its network overflowed. Try normalize=True or a lower "
                "learning_rate."
            )
        for column, values in zip(chunk.action + chunk.extras, action + extras):
            column[:] = values
        envs.take(moved, state, chunk, 0)

    def get_state(self) -> State:
        return super().get_state() | {"scanned": self._scanned}

    def set_state(self, state: State) -> bool:
        self._scanned = state.get("scanned", False)
        return super().set_state(state)
