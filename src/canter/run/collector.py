"""Acting in environments until a chunk is full. It can stop after any step, and go on."""

import copy
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from canter.core import seeds
from canter.core.errors import NonFiniteError
from canter.core.protocols import Policy
from canter.core.records import Arrays, Chunk, Collect, Noise, Observation, Params, Progress, State
from canter.envs.actions import action_decoder
from canter.envs.stepping import Envs
from canter.run.appraisal import first_errors
from canter.run.scripts import Script

Act = Callable[..., Arrays]  # a policy that is bound to its params


class Watch:
    """What a listener shares with the loop."""

    def __init__(self) -> None:
        self.wake_at = math.inf  # from this step on, the loop yields after each one
        self.reads_infos = False
        self.may_span = 1  # iterations that the next UPDATED may stand for
        self.spanned = 1  # and those that the last one did
        self.may_finish = math.inf  # episodes, after which the next UPDATED is due at once
        self.seconds = {"environment": 0.0, "updating": 0.0}


def example_inputs(policy: Any, chunk: Chunk) -> tuple:
    """What `policy.act` takes after the params, for this chunk's slots."""
    (leaves, mask), slots = chunk.observation, chunk.first.shape[1]
    cast = tuple(x[0].astype(dtype) for x, dtype in zip(leaves, policy.input_dtypes))
    noise = tuple(np.zeros((slots, *each.shape), np.float32) for each in policy.noise)
    observation = Observation(cast, None if mask is None else mask[0])
    return policy.initial_state(slots), observation, chunk.first[0], noise


class Collector:
    def __init__(
        self,
        envs: Envs,
        policy: Policy,
        seed: int,
        path: tuple[int, ...],
        compile_: Callable[[Params, tuple], Any],
    ) -> None:
        """Resets the environments.

        `path` sets its seeds apart from earlier collectors'. `compile_` makes a `Forward`.
        """
        self._envs, self._policy, self._compile = envs, policy, compile_
        self._decode = action_decoder(envs.actions)
        self._slots = slots = range(envs.first_slot, envs.first_slot + envs.count)
        self._generators = [seeds.generator(seed, seeds.Stream.NOISE, i, *path) for i in slots]
        env_seeds = [seeds.derive(seed, seeds.Stream.ENVIRONMENT, i, *path) for i in slots]
        envs.set_turn(path[0])  # so that short runs do not all begin with one partner
        self.chunk = envs.start(env_seeds)
        self.filled = 0  # steps taken in the chunk, and so the row of the present observation
        self.complete = False  # the step last yielded at is its rollout's last
        self._open = False  # the chunk has been begun and not handed over
        self._state = policy.initial_state(envs.count)
        # For each of the policy's noises, [draw, slot, ...]
        self._noise = [np.zeros((1, envs.count, *n.shape), np.float32) for n in policy.noise]
        self._hold = 1  # the steps that a draw for the rollout lasts
        self._forward: Any = None

    def fill(
        self, job: Collect, params: Params, progress: Progress, script: Script, watch: Watch
    ) -> Iterator[None]:
        """Fill `chunk`, or finish an unfinished one. It yields after the steps that are watched."""
        if not self._open:
            self._begin(job, params)
        if job.turn is not None:
            self._envs.set_turn(job.turn)
        act = self._compiled(self.chunk.params).bind(self.chunk.params)
        return self._steps(job, itertools.repeat(act), progress, script, watch)

    def _steps(
        self, job: Collect, acts: Iterator[Act], progress: Progress, script: Script, watch: Watch
    ) -> Iterator[None]:
        """One for each of `acts`, until the chunk is full."""
        envs, chunk, decode, at = self._envs, self.chunk, self._decode, self.filled
        infos = chunk.infos
        columns = [column[at:] for column in chunk.inputs()] if at else chunk.inputs()
        noise = map(self._rows, self._policy.noise, self._noise)
        state_at = len(chunk.action)
        extras_at = state_at + len(self._state)
        envs.steps, episodes, scripted_until = progress.steps, job.episodes, job.scripted_until
        if job.scripted_steps > 0:
            scripted_until = job.scripted_from(envs.steps - int(chunk.valid[:at].sum()))
        appraisal = job.appraisal
        clock, seconds = time.perf_counter, watch.seconds
        state, step, actions = tuple(self._state), envs.step, list(enumerate(chunk.action))
        extras = list(enumerate(chunk.extras, extras_at))  # with their places among the results
        for t, act, inputs in zip(range(at, len(chunk.reward)), acts, zip(*columns, *noise)):
            if episodes and progress.rollout_episodes >= episodes:
                break
            results = act(*state + inputs)
            try:
                action = decode(results)
            except NonFiniteError as error:
                raise NonFiniteError(
                    f"At step {envs.steps:,} the policy gave {error} for {envs.name}: its network "
                    "overflowed. Try normalize=True or a lower learning_rate."
                ) from None
            if envs.steps < scripted_until:
                for column, values in zip(chunk.action, action):
                    column[t] = values  # for a script that leaves some agents to the policy
                action = script(chunk, t, self._generators)
            for index, column in actions:
                column[t] = action[index]
            for index, column in extras:
                column[t] = results[index]
            started = clock()
            step(action, chunk, t)
            seconds["environment"] += clock() - started
            if infos is not None:
                infos.append([copy.deepcopy(envs.info(slot)) for slot in range(envs.count)])
            if state:
                self._state = state = results[state_at:extras_at]
            self.filled = t + 1
            progress.steps = envs.steps
            if episodes:
                progress.rollout_episodes += int((chunk.terminated[t] | chunk.truncated[t]).sum())
            if appraisal and 1 in chunk.truncated[t].tobytes():
                chunk.errors[t] = self._value(act, self._finals(t))  # kept there until the end
            if envs.steps >= watch.wake_at:
                self.complete = progress.rollout_episodes >= episodes if episodes else self.full
                yield
        if appraisal:
            last = self._value(next(acts), [column[-1] for column in chunk.inputs()])
            chunk.errors[:] = first_errors(chunk, last, chunk.errors, appraisal)
        self._open = False

    def _finals(self, t: int) -> list[np.ndarray]:
        return [*(column[t] for column in self.chunk.final), np.zeros(self._envs.count, bool)]

    def _value(self, act: Act, inputs: list[np.ndarray]) -> np.ndarray:
        """Of an observation that follows the last step. It is the last of an appraiser's extras."""
        return act(*self._state, *inputs, *(np.zeros_like(x[0]) for x in self._noise))[-1]

    @property
    def full(self) -> bool:
        return self.filled == len(self.chunk.reward)

    def taken(self) -> Chunk:
        """The steps that were filled."""
        chunk = self.chunk if self.full else self.chunk.part(0, self.filled)
        return chunk if chunk.errors is None else chunk._replace(extras=chunk.extras[:-2])

    def _rows(self, noise: Noise, draws: np.ndarray) -> Iterable[np.ndarray]:
        """The noise of each step still to come."""
        if noise.held == "step":
            return draws[self.filled :]
        if noise.held == "rollout":
            return (draws[t // self._hold] for t in itertools.count(self.filled))
        return self._by_episode(noise, draws[0])

    def _by_episode(self, noise: Noise, present: np.ndarray) -> Iterator[np.ndarray]:
        while True:
            for slot in self.chunk.first[self.filled].nonzero()[0]:
                present[slot] = noise.draw([self._generators[slot]], 1)[0, 0]
            yield present

    def _compiled(self, params: Params) -> Any:
        if self._forward is None:
            self._forward = self._compile(params, example_inputs(self._policy, self.chunk))
        return self._forward

    def _open_chunk(self, job: Collect, params: Params) -> None:
        chunk = self.chunk
        chunk.rewind(self.filled)
        if len(chunk.reward) != job.steps or chunk.params is None:
            chunk = self._resized(job.steps, params)
        errors = np.zeros(chunk.reward.shape, np.float32) if job.appraisal else None
        self.chunk = Chunk(*chunk[:9], self._state, params, [] if job.keep_infos else None, errors)
        self.filled, self._open = 0, True

    def _begin(self, job: Collect, params: Params) -> None:
        self._open_chunk(job, params)
        self._hold = job.hold_noise if job.hold_noise > 0 else job.steps
        epsilon = (
            job.epsilons(self._slots, self._envs.all_slots) if job.epsilon_spread else job.epsilon
        )
        for index, noise in enumerate(self._policy.noise):
            if noise.held != "episode":
                count = self._draws(noise, job.steps)
                self._noise[index] = noise.draw(self._generators, count, epsilon)

    def _draws(self, noise: Noise, steps: int) -> int:
        return steps if noise.held == "step" else -(-steps // self._hold)

    def _resized(self, steps: int, params: Params) -> Chunk:
        chunk = self._opened_at(steps, 0)
        extras = self._compiled(params).results[len(chunk.action) + len(self._state) :]
        return chunk._replace(extras=tuple(np.zeros((steps, *x.shape), x.dtype) for x in extras))

    def _opened_at(self, steps: int, row: int) -> Chunk:
        """A new chunk that starts from this row of the present one."""
        chunk = self._envs.allocate(steps)
        for new, old in zip(chunk.inputs(), self.chunk.inputs()):
            new[0] = old[row]
        return chunk

    def next_to_store(self) -> list[Any]:
        """The observation that the next chunk to be handed over begins with."""
        return [leaf[0 if self._open else self.filled] for leaf in self.chunk.observation.leaves]

    def get_state(self) -> State:
        chunk = self.chunk if self._open else self._opened_at(1, self.filled)
        return {
            "envs": self._envs.get_state(),
            "generators": [generator.bit_generator.state for generator in self._generators],
            "chunk": chunk.to_state(),
            "open": self._open,
            "filled": self.filled if self._open else 0,
            "state": [np.array(part) for part in self._state],
            "noise": [np.array(draws if self._open else draws[:1]) for draws in self._noise],
            "hold": self._hold,
        }

    def set_state(self, state: State) -> bool:
        """Returns False, and is then of no further use, if the episodes cannot be brought back."""
        chunk = Chunk.from_state(state["chunk"])
        if "envs" not in state or (chunk.observation.mask is not None) != self._envs.masked:
            return False
        if not self._envs.set_state(state["envs"]):
            return False
        for generator, saved in zip(self._generators, state["generators"]):
            generator.bit_generator.state = saved
        self.chunk, self._open, self.filled = chunk, state["open"], state["filled"]
        self._state = tuple(state["state"])
        self._noise, self._hold = [np.array(draws) for draws in state["noise"]], state["hold"]
        return True
