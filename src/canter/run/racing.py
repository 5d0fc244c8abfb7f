"""A group of candidates' whole episodes in a JAX environment, as one compiled call."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.core.errors import NonFiniteError
from canter.core.records import Episode, Params, Scores, Trial
from canter.envs.compiled import Compiled, decoded, folded, select
from canter.envs.pure import root_keys
from canter.run.population import Runner
from canter.run.scanning import as_inputs


class Racer(Runner):
    def __init__(self, envs: Compiled, policy: Any) -> None:
        """In `policy`, every slot has its own row of weights."""
        super().__init__(None)
        self.envs, self._policy = envs, policy

    def _episodes(self, params: Params, roots: Any, live: Any, cap: Any) -> dict[str, Any]:
        envs, policy = self.envs, self._policy

        def step(at: dict[str, Any]) -> dict[str, Any]:
            live, lengths = at["live"], at["lengths"] + at["live"]
            first = jnp.full(envs.count, at["t"] == 0)
            raw, memory, _ = policy.act(
                params, at["memory"], as_inputs(policy, at["seen"]), first, ()
            )
            moved = jax.vmap(envs.pure.step)(
                folded(roots[0], at["t"]), at["state"], decoded(envs.actions, raw)
            )
            checked = (
                jnp.isfinite(x).reshape(envs.count, -1).all(1)
                for x in (*raw, *moved.seen, moved.reward)
            )
            # Welford's running mean and sum of squares, for each slot.
            means, squares = [], []
            for index, mean, square in zip(self._observed, at["means"], at["squares"]):
                gap, count = at["seen"][index] - mean, lengths.reshape(-1, *[1] * (mean.ndim - 1))
                means.append(mean + gap / count)
                squares.append(square + gap * (at["seen"][index] - means[-1]))
            success = jnp.float32(moved.info.get("is_success", at["success"])).reshape(
                envs.count, -1
            )
            return {
                "t": at["t"] + 1,
                "live": live & ~(moved.terminated | moved.truncated),
                "sound": at["sound"] & (jnp.stack(list(checked)) | ~live).all(),
                "seen": select(live, moved.seen, at["seen"]),
                "state": moved.state,
                "memory": memory,
                "lengths": lengths,
                "returns": at["returns"] + jnp.where(live, moved.reward, 0),
                "success": jnp.where(live, success.mean(1), at["success"]),
                "means": select(live, tuple(means), at["means"]),
                "squares": select(live, tuple(squares), at["squares"]),
            }

        (seen, state), zeros = jax.vmap(envs.pure.reset)(folded(roots[1], 0)), jnp.zeros(envs.count)
        start = {"t": jnp.uint32(0), "live": live, "sound": True, "seen": seen, "state": state}
        start |= {"lengths": jnp.int32(zeros), "returns": zeros, "success": zeros + jnp.nan}
        start |= dict.fromkeys(
            ("means", "squares"), tuple(jnp.zeros(seen[i].shape) for i in self._observed)
        )
        start["memory"] = policy.initial_state(envs.count)
        return jax.lax.while_loop(lambda at: at["live"].any() & (at["t"] < cap), step, start)

    def _heat(
        self, trial: Trial, own_seeds: Sequence[int], rows: np.ndarray, so_far: Scores
    ) -> Scores:
        envs, used, started = self.envs, len(own_seeds), time.perf_counter()
        roots, live = (
            root_keys(np.resize(own_seeds, envs.count).tolist()),
            np.arange(envs.count) < used,
        )
        params, cap = self._params._replace(weights=rows), np.uint32(min(trial.cap, 2**31))
        race = envs.pure.kept(self, lambda: jax.jit(functools.partial(self._episodes)))
        end = jax.device_get(race(params, roots, live, cap))
        if not end["sound"]:
            raise NonFiniteError(
                f"In the generation from step {envs.steps:,}, an action, or an observation or "
                f"reward of {envs.name}, was not finite. Fix the environment, or try a lower sigma."
            )
        returns, lengths, successes = (
            end[x][:used].tolist() for x in ("returns", "lengths", "success")
        )
        for moments, means, squares in zip(
            so_far.moments if trial.observed else (), end["means"], end["squares"]
        ):
            for count, mean, square in zip(lengths, means, squares):
                moments.join(count, mean, square / count)
        outcomes = (None if np.isnan(x) else x for x in successes)
        return so_far._replace(
            episodes=so_far.episodes + list(map(Episode, range(used), returns, lengths, outcomes)),
            steps=so_far.steps + sum(lengths),
            seconds=so_far.seconds + time.perf_counter() - started,
        )
