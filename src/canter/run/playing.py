"""Handing episodes out to players, in this thread or in the background."""

import functools
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from canter.core.errors import SettingError
from canter.core.protocols import Policy
from canter.core.records import Params
from canter.envs.copies import Copies
from canter.envs.slots import Slots
from canter.run.collector import example_inputs
from canter.run.forward import Forward
from canter.run.player import Actor, Order, Played, Player
from canter.run.pool import Call
from canter.run.worker import Needs
from canter.run.workers import Workers

_AHEAD = 32  # episodes for each worker that may pass one that is slow to end


class Playing:
    actor: Actor  # it plays the episodes that begin from now on

    def __init__(self, envs: Slots) -> None:
        """`envs` is one copy, or `Workers` that each hold a `Player` with one."""
        self.envs = envs
        self._traced: tuple[Policy, Forward, tuple[int, Any]] | None = None
        self._held: dict[int, Actor] = {}
        self._inline: Player | None = None
        if isinstance(envs, Workers):
            envs.pool.revive, envs.pool.loss = (
                self._reviving,
                "restarts, and plays its episode again",
            )
            envs.pool.ask(lambda _: ("prepare", (envs.use_masking,)))
        elif isinstance(envs, Copies):
            self._inline = Player(None)
            self._inline.envs = envs
            self._inline.prepare(envs.use_masking)
        else:
            raise SettingError("Episodes are played in one environment each, not in a vector.")

    def _reviving(self, index: int) -> list[Call]:
        envs: Any = self.envs
        self._held.pop(index, None)
        return [*envs.reopening(index), ("prepare", (envs.use_masking,))]

    @functools.cached_property
    def example(self) -> Any:
        """A chunk that shows whether there are masks. Ask for it before any episode is played."""
        envs: Any = self.envs
        player = self._inline
        return player.example() if player else envs.pool.ask(lambda _: ("example", ()), [0])[0]

    def actor_of(self, policy: Policy, params: Params, device: Any, version: int) -> Actor:
        if self._traced is None or self._traced[0] is not policy:
            forward = Forward(policy.act, params, example_inputs(policy, self.example), device)
            sent = forward if self._inline else forward.portable(policy)
            self._traced = policy, forward, (version, sent)
        needs = Needs(policy.noise, policy.input_dtypes, policy.initial_state(1))
        return Actor(version, None, self._traced[2], needs, self._traced[1].needed(params))

    def results(self, orders: Iterable[Order]) -> Iterator[Played | None]:
        """Each episode as it ends, and None now and then while none does."""
        fresh, following = iter(orders), deque[Order]()
        flying: dict[int, Order] = {}
        started = 0

        def following_on(order: Order, played: Played) -> Played:
            if order.quota and (left := order.quota - len(played.rewards)):
                following.append(order._replace(number=order.number + order.stride, quota=left))
            return played

        def next_order() -> Order | None:
            return following.popleft() if following else next(fresh, None)

        if player := self._inline:
            while order := next_order():
                player.become(self.actor)
                yield following_on(order, player.play(order))
            return
        pool = self.envs.pool  # type: ignore[attr-defined]
        turns: dict[int, int] = {}  # of each worker's episode, in the order of their starts
        while True:
            for index in range(pool.count):
                near = started - min(turns.values(), default=started) < _AHEAD * pool.count
                if index not in flying and near and (order := next_order()):
                    flying[index], turns[index], started = order, started, started + 1
                    pool.submit(index, functools.partial(self._calls, index, self.actor, order))
            if not flying:
                return
            answers = pool.take(0.1)
            for index in answers:
                del turns[index]
            yield from [following_on(flying.pop(i), x) for i, x in answers.items()]
            yield None

    def _calls(self, index: int, actor: Actor, order: Order) -> list[Call]:
        change: list[Call] = [] if self._held.get(index) is actor else [("become", (actor,))]
        self._held[index] = actor
        return [*change, ("play", (order,))]


class Background:
    """Episodes that go on while the caller is busy. Inline, they wait to be asked for."""

    def __init__(self, playing: Playing, orders: Iterable[Order]) -> None:
        self._results, self._played = playing.results(orders), deque[Played]()
        self._stop, self._over = threading.Event(), threading.Event()
        self._failure: BaseException | None = None
        self._threaded = isinstance(playing.envs, Workers)
        if self._threaded:
            threading.Thread(target=self._run, name="canter-episodes", daemon=True).start()

    def _run(self) -> None:
        while not self._over.is_set():
            self._advance()

    def _advance(self) -> None:
        try:
            if self._stop.is_set():
                raise StopIteration
            if played := next(self._results):
                self._played.append(played)
        except BaseException as error:
            self._failure = None if isinstance(error, StopIteration) else error
            self._over.set()

    @property
    def busy(self) -> bool:
        return not self._over.is_set()

    def take(self, timeout: float | None) -> list[Played]:
        """Those that have ended, once all have or the time is up. A failure loses none of them."""
        if self._threaded:
            self._over.wait(timeout)
        elif self.busy:
            deadline = None if timeout is None else time.monotonic() + timeout
            self._advance()
            while self.busy and (deadline is None or time.monotonic() < deadline):
                self._advance()
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        played = [self._played.popleft() for _ in range(len(self._played))]
        return sorted(played, key=lambda each: each.number)

    def stop(self) -> None:
        self._stop.set()
        if self._threaded:
            self._over.wait()
        self._over.set()
