"""A batch of copies of a JAX environment, stepped by one compiled call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.core.errors import NonFiniteError, UsageError
from canter.core.records import Arrays, Chunk, State
from canter.core.spaces import Layout
from canter.envs.pure import AsGymnasium, Moved, Pure, root_keys
from canter.envs.stepping import Envs
from canter.envs.values import VALUE_ERRORS, all_true, read, read_reward


def decoded(actions: Layout, action: Arrays) -> Arrays:
    """As `action_decoder` does it, inside compiled code. A NaN stays one, for the host to see."""

    def member(leaf: Any, x: Any) -> Any:
        if not leaf.is_box:
            return x.astype(jnp.int32) + leaf.low.astype(np.int32)
        inside = jnp.clip(
            x if leaf.is_float else jnp.rint(x), np.float32(leaf.low), np.float32(leaf.high)
        )
        return inside.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))

    return tuple(map(member, actions.leaves, action))


def select(rows: Any, chosen: Arrays, otherwise: Arrays) -> Arrays:
    pairs = zip(chosen, otherwise)
    return tuple(
        jnp.where(rows.reshape(-1, *[1] * (x.ndim - 1)), x, y).astype(y.dtype) for x, y in pairs
    )


def folded(roots: Any, number: Any) -> Any:
    return jax.vmap(jax.random.fold_in, (0, None))(roots, number)


class Compiled(Envs):
    """Its state is arrays, so a resume is always exact. Finished episodes are reset at once."""

    def __init__(self, pure: Pure, count: int) -> None:
        super().__init__(AsGymnasium(pure), count, pure.observation_space, pure.action_space)
        self.pure, self.name = pure, pure.name
        self.traits = self.traits._replace(name=pure.name, time_limit=pure.time_limit)
        self.state: Arrays = ()
        self.roots, self.tick = root_keys([None] * count), 0  # tick: steps and resets of the batch
        self._infos: Any = {}  # [T, B] arrays, of the steps that `take` got
        self._row, self._start = 0, 0  # the last that was counted, and the chunk's row of the first

    def _jitted(self, method: Callable[..., Any]) -> Any:
        # JAX would answer for the same method from its own cache, and a partial is a new function.
        return self.pure.kept(method, lambda: jax.jit(functools.partial(method)))

    def _begin(self, roots: Any, tick: Any) -> tuple[Arrays, Arrays]:
        return jax.vmap(self.pure.reset)(folded(roots[1], tick))

    def advance(self, roots: Any, tick: Any, state: Arrays, action: Arrays) -> Moved:
        """Pure. `after_reset` is the observation to act on next, and `state` belongs to it."""
        moved = jax.vmap(self.pure.step)(folded(roots[0], tick), state, action)
        if moved.after_reset:
            return moved
        ended = moved.terminated | moved.truncated

        def restarted() -> tuple[Arrays, Arrays]:
            seen, fresh = self._begin(roots, tick + 1)
            return select(ended, seen, moved.seen), select(ended, fresh, moved.state)

        seen, state = jax.lax.cond(ended.any(), restarted, lambda: (moved.seen, moved.state))
        return moved._replace(state=state, after_reset=seen)

    def _reset(self, seeds: Sequence[int] | None) -> tuple[Arrays, Sequence[Mapping[str, Any]]]:
        self.roots, self.tick = (root_keys(seeds), 0) if seeds else (self.roots, self.tick + 1)
        seen, self.state = self._jitted(self._begin)(self.roots, np.uint32(self.tick))
        return tuple(x[0] for x in self._read([np.asarray(x)[None] for x in seen])), [
            {}
        ] * self.count

    def step(self, action: Arrays, chunk: Chunk, t: int) -> None:
        moved = self._jitted(self.advance)(self.roots, np.uint32(self.tick), self.state, action)
        self.take(
            jax.tree.map(lambda x: np.asarray(x)[None], moved._replace(state=())),
            moved.state,
            chunk,
            t,
        )
        self.count_steps(chunk, t, t + 1)

    def take(self, moved: Moved, state: Arrays, chunk: Chunk, at: int) -> None:
        """Check the outcome of some steps, [T, B, ...], and write it from this row on."""
        steps = len(moved.reward)
        rows, following = slice(at, at + steps), slice(at + 1, at + steps + 1)
        finals, seen = self._read(moved.seen), self._read(moved.after_reset)
        if not all_true(np.isfinite(moved.reward)):
            self._blame(lambda t, slot: read_reward(moved.reward[t, slot]), steps)
        for column, values in zip(chunk.observation.leaves, seen):
            column[following] = values
        for column, values in zip(chunk.final, finals):
            column[rows] = values
        chunk.reward[rows], chunk.first[following] = (
            moved.reward,
            moved.terminated | moved.truncated,
        )
        chunk.terminated[rows], chunk.truncated[rows] = moved.terminated, moved.truncated
        self.state, self.tick, self._infos, self._start = (
            state,
            (self.tick + steps) % 2**31,
            moved.info,
            at,
        )

    def _read(self, leaves: Any) -> Arrays:
        layout = self.observations
        try:
            return read(layout, layout.join(leaves), leaves[0].shape[:2])
        except VALUE_ERRORS:
            self._blame(
                lambda t, i: read(layout, layout.join(x[t, i, ...] for x in leaves)), len(leaves[0])
            )
            raise

    def _blame(self, check: Callable[[int, int], Any], steps: int) -> None:
        for t, slot in np.ndindex(steps, self.count):
            try:
                check(t, slot)
            except VALUE_ERRORS as error:
                self.steps += (t + 1) * self.count
                raise self._locate(slot, error) from None
        raise NonFiniteError(f"{self.name} returned a value that is not finite.")

    def count_steps(self, chunk: Chunk, start: int, stop: int) -> None:
        """Count these rows, which `take` has written, with the episodes that end in them."""
        ends = chunk.first[start + 1 : stop + 1]
        marks = range(start, stop) if self.tally else (start + ends.any(1).nonzero()[0]).tolist()
        self.steps += (stop - start) * self.count
        for t in dict.fromkeys([*marks, stop - 1]):
            # One reward after another, so that where a run stops makes no difference to a sum.
            self._returns = (
                np.vstack([self._returns, chunk.reward[start : t + 1]]).cumsum(0)[-1].tolist()
            )
            self._lengths = (np.array(self._lengths) + t + 1 - start).tolist()
            self._row, start = t, t + 1
            for slot in range(self.count) if self.tally else ():
                self._count_info(slot, self.info(slot))
            for slot in chunk.first[t + 1].nonzero()[0].tolist():
                info = self.info(slot) if self.tally or "is_success" in self._infos else {}
                self._end_episode(slot, info, chunk.terminated[t, slot])

    def info(self, slot: int) -> dict[str, Any]:
        return jax.tree.map(lambda x: x[self._row - self._start, slot], self._infos)

    def _ask_mask(self, slot: int) -> Any:
        raise NotImplementedError("a JAX environment offers no mask")

    def render(self) -> None:
        raise UsageError(f"{self.name} is compiled, and does not render.")

    def tell(self, progress: float, mean_return: float | None) -> None:
        raise NotImplementedError("a JAX environment has no curriculum")

    def close(self) -> None:
        """It holds nothing but arrays."""

    def get_state(self) -> State:
        return {
            "compiled": jax.device_get([self.state, self.roots, self._infos]),
            "counts": [self.tick, self._row, self._start],
            "totals": [list(self._episodes), list(self._returns), list(self._lengths)],
            "tally": self.tally and self.tally.get_state(),
        }

    def set_state(self, state: State) -> bool:
        arrays, roots, infos = state.get("compiled", ((), None, None))
        if [(x.shape, x.dtype) for x in arrays] != [(x.shape, x.dtype) for x in self.state]:
            return False
        self.state, self.roots, self._infos = tuple(arrays), roots, infos
        self.tick, self._row, self._start = state["counts"]
        self._episodes, self._returns, self._lengths = map(list, state["totals"])
        if self.tally and state["tally"]:
            self.tally.set_state(state["tally"])
        return True
