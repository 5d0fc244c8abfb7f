"""The same loop, with actors that do not wait for the learner.

Only the pure update leaves the main thread. While it runs, that thread keeps the workers busy and
makes the next batch ready, so that no state needs a lock.
"""

import contextlib
import functools
import socket
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Any

import numpy as np

from canter.core.protocols import Outcome
from canter.core.records import Arrays, Collect, Params, State, Update
from canter.run.collector import Watch
from canter.run.gatherer import Gatherer
from canter.run.streamer import Pace, Streamer
from canter.run.trainer import Event, Trainer


class AsynchronousTrainer(Trainer):
    phases = ("waiting", "loading")
    store: Any  # it also has `sample_ahead`
    _ahead: Any  # a batch that is ready, after the request that it was made for

    def set_weights(self, weights: Arrays) -> None:
        super().set_weights(weights)
        if not hasattr(self, "pace"):
            self.pace = Pace(self.params)
        self.pace.params, self.pace.published = self.params, self.pace.version

    def _gatherer(self, *arguments: Any) -> Gatherer:
        return Streamer(self.pace, *arguments)

    def run(self, watch: Watch) -> Generator[Event, None, None]:
        self._seconds, self._ahead = watch.seconds, None
        self._seconds |= {name: self._seconds.get(name, 0.0) for name in self.phases}
        self.pace.max_lag = self.algorithm.config.max_policy_lag
        self._done, self._bell = socket.socketpair()
        with self._done, self._bell, ThreadPoolExecutor(1, "canter-learner") as self._thread:
            yield from super().run(watch)

    def _collect(self, job: Collect, watch: Watch) -> Generator[Event, None, None]:
        if job.appraisal and self.normaliser:
            scale = self.normaliser.reward_scale
            job = job._replace(appraisal=job.appraisal._replace(reward_scale=scale))
        yield from super()._collect(job, watch)
        if not isinstance(self.collector, Streamer):
            self.pace.lags.append(self.pace.version - self.pace.published)
            self.pace.depths.append(0)

    def _acting_params(self) -> Params:
        return self.pace.params

    @contextlib.contextmanager
    def _loading(self) -> Generator[None, None, None]:
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        self._seconds["loading"] += seconds
        self._seconds["updating"] -= seconds  # the loop times the two together

    def _sample(self, request: Update) -> Any:
        made_for, batch = self._ahead or (None, None)
        self._ahead = None
        with self._loading():
            return self.store.sample(request, batch if made_for == _shape_of(request) else None)

    def _learn(self, update: Callable[[], Outcome], request: Update) -> Outcome:
        if not isinstance(streamer := self.collector, Streamer):
            return update()
        future = self._thread.submit(update)
        future.add_done_callback(functools.partial(_ring, self._bell))
        streamer.pump(0)
        while True:
            if self._ahead is None:
                with self._loading():
                    batch = self.store.sample_ahead(request, streamer.coming(), self.devices.load)
                self._ahead = batch and (_shape_of(request), batch)
            if future.done():
                self._done.recv(1)
                return future.result()
            streamer.pump(None, [self._done])

    def _update(self, request: Update) -> None:
        super()._update(request)
        pace = self.pace
        pace.version += request.last
        if pace.version - pace.published >= self.algorithm.config.publish_interval:
            pace.params, pace.published = self.params, pace.version

    def gauges(self) -> dict[str, float]:
        lags, depths = self.pace.lags, self.pace.depths
        if not lags:
            return super().gauges()
        row = {"policy_lag": fmean(lags), "policy_lag_max": max(lags), "queue_depth": fmean(depths)}
        lags.clear()
        depths.clear()
        return super().gauges() | {f"async/{name}": value for name, value in row.items()}

    def get_state(self) -> State:
        pace = self.pace
        stale = [_on_host(x) for x in pace.params] if pace.published < pace.version else None
        counts = [pace.version, pace.published, list(pace.lags), list(pace.depths)]
        return super().get_state() | {"pace": counts, "published": stale}

    def set_state(self, state: State) -> None:
        """After the weights have been set."""
        super().set_state(state)
        pace = self.pace
        pace.version, pace.published, lags, depths = state["pace"]
        pace.lags.extend(lags)
        pace.depths.extend(depths)
        if state["published"]:
            pace.params = Params(*state["published"])


def _shape_of(request: Update) -> Update:
    """What a batch that was made ahead must agree on."""
    return request._replace(last=True, minibatches=1, beta=1.0)


def _ring(bell: socket.socket, _: Any) -> None:
    bell.send(b".")


def _on_host(value: Any) -> Any:
    return tuple(map(np.asarray, value)) if isinstance(value, tuple) else np.asarray(value)
