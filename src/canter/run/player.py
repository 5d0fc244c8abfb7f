"""Playing one whole episode at a time, inline or in a worker.

An episode depends on its number and the seed alone, and so not on who plays it.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from canter.core import seeds
from canter.core.errors import NonFiniteError
from canter.core.records import Arrays, Chunk, Episode, Params
from canter.envs.actions import action_decoder
from canter.envs.statistics import frozen_at
from canter.run.collector import example_inputs
from canter.run.scripts import random_script
from canter.run.worker import Needs, Worker, compiled


class Actor(NamedTuple):
    """A policy with its weights, or else a function that makes a script from the `Envs`."""

    version: int
    make_script: Any = None
    forward: Any = None  # a number that stands for it, and what `Forward.portable` gives
    needs: Needs | None = None
    params: Params | None = None
    epsilon: float = 0.0  # the policy's own, where it is not deterministic
    statistics: Any = ()  # for the environment's normalising wrappers


class Order(NamedTuple):
    number: int
    seed: int  # the root
    cap: int  # steps, after which the episode is cut
    deterministic: bool = True
    epsilon: float = 0.0
    record: bool = True
    quota: int = 0  # if set, episodes go on until they add up to so many steps
    stride: int = 1  # between their numbers


class Played(NamedTuple):
    number: int
    seed: int  # the environment's
    version: int
    episode: Episode
    terminated: bool
    truncated: bool
    cut: bool
    # Empty unless it was recorded:
    observations: Arrays  # T + 1
    actions: Arrays
    rewards: np.ndarray
    infos: list[dict[str, Any]]


class Player(Worker):
    _portable: Any = None

    def prepare(self, use_masking: bool | None) -> None:
        self.envs.use_masking, self.envs.goes_on = use_masking, False

    def example(self) -> Chunk:
        return self.envs.start([0])

    def become(self, actor: Actor) -> None:
        self._actor = actor

    def _choices(self, chunk: Chunk, order: Order) -> Iterator[Arrays]:
        """The action for whatever row 0 of the chunk holds by then."""
        actor, envs = self._actor, self.envs
        generators = [seeds.generator(order.seed, seeds.Stream.NOISE, order.number)]
        if actor.make_script:
            script = actor.make_script(envs)
            own: Iterator[Arrays] = iter(lambda: script(chunk, 0, generators), None)
        else:
            own = self._by_policy(chunk, order, generators)
        explore = random_script(envs)
        for action in own:
            explores = order.epsilon and generators[0].random() < order.epsilon
            yield explore(chunk, 0, generators) if explores else action

    def _by_policy(self, chunk: Chunk, order: Order, generators: list[Any]) -> Iterator[Arrays]:
        actor, decode = self._actor, action_decoder(self.envs.actions)
        needs: Any = actor.needs
        assert actor.params is not None
        state, *_, zeros = inputs = example_inputs(needs, chunk)
        if self._portable is None or self._portable[0] != actor.forward[0]:
            self._portable = actor.forward[0], compiled(actor.forward[1], actor.params, inputs)
        act, noise, count = self._portable[1].bind(actor.params), list(zeros), len(chunk.action)
        held = False
        while True:
            for index, each in enumerate(() if order.deterministic else needs.noise):
                if each.held == "step" or not held:
                    noise[index] = each.draw(generators, 1, actor.epsilon)[0]
            results, held = act(*state, *(x[0] for x in chunk.inputs()), *noise), True
            state = results[count : count + len(state)]
            try:
                yield decode(results)
            except NonFiniteError as error:
                raise NonFiniteError(f"The policy gave {error}: its network overflowed.") from None

    def play(self, order: Order) -> Played:
        envs, statistics = self.envs, self._actor.statistics
        seed = seeds.derive(order.seed, seeds.Stream.ENVIRONMENT, order.number)
        rows: list[Arrays] = []
        rewards, infos = [], []
        with frozen_at(envs.env, statistics) if statistics else contextlib.nullcontext():
            envs.set_turn(order.number)
            chunk, envs.finished = envs.start([seed]), []
            leaves, step = chunk.observation.leaves, envs.step
            for action in self._choices(chunk, order):
                step(action, chunk, 0)
                rewards.append(chunk.reward.item())
                if order.record:
                    rows.append(tuple(x[0].copy() for x in leaves) + action)
                    infos.append(copy.deepcopy(envs.info(0)))
                if envs.finished or len(rewards) >= min(order.cap, order.quota or order.cap):
                    break
                chunk.rewind()
        cut = not envs.finished
        episode = envs.cut_short(0, sum(rewards), len(rewards)) if cut else envs.finished[0]
        last = [x[1] for x in leaves] if cut else [x[0] for x in chunk.final]
        columns = list(zip(*rows))
        observations = tuple(np.concatenate([*x, y]) for x, y in zip(columns, last[: len(leaves)]))
        actions = tuple(map(np.concatenate, columns[len(leaves) :]))
        about = order.number, seed, self._actor.version, episode
        ends = not cut and chunk.terminated.item(), cut or chunk.truncated.item(), cut
        return Played(*about, *ends, observations, actions, np.array(rewards), infos)
