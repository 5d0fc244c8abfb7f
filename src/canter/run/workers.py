"""Slots spread over workers."""

import contextlib
import dataclasses
import itertools
import sys
from typing import Any

import cloudpickle
import gymnasium

from canter.core.errors import SettingError
from canter.envs.make import Recipe, find_spec, is_instance
from canter.envs.reach import raised
from canter.envs.slots import Slots, closed_on_failure
from canter.envs.statistics import NORMALISERS
from canter.run.pool import Call, Pool, Where
from canter.run.worker import Worker


class Workers(Slots):
    def __init__(
        self, source: Any, recipe: Recipe, count: int, where: Where, kind: type = Worker
    ) -> None:
        slots = recipe.n_envs or count
        _check(source, slots, count)
        ends = [slots * index // count for index in range(count + 1)]
        self.shares = list(itertools.starmap(range, itertools.pairwise(ends)))
        specs = [] if isinstance(source, str) and ":" in source else registered_specs()
        self._opening: list[Call] = [
            ("open", (source, dataclasses.replace(recipe, n_envs=len(x)), x.start, slots, specs))
            for x in self.shares
        ]
        self.make_script: Any = None  # from a worker's `Envs` to its prefill
        self.infos: Any = None  # of the step that a callback is being shown
        self._told: list[Call] = []
        self._untold: set[int] = set()
        self._assigned: list[dict[Any, Call]] = [{} for _ in self.shares]
        self.pool = Pool(kind, count, where)
        with closed_on_failure(self):
            found = self.pool.start(self._opening.__getitem__, "make its environment")
            super().__init__(found[0], slots)
            for share, traits in zip(self.shares, found):
                self.check_like(traits, share.start)
        self.pool.revive = self.reopening
        self.pool.name = f"Worker {{index}} of {self.name}"
        self.pool.loss = "restarts with a new seed, and its episodes count as truncated"

    def reopening(self, index: int) -> list[Call]:
        self._untold.discard(index)
        return [self._opening[index], *self._assigned[index].values(), *self._told]

    def news(self, index: int) -> list[Call]:
        """What goes before a worker's next job."""
        untold = index in self._untold
        self._untold.discard(index)
        return self._told * untold

    def info(self, slot: int) -> dict[str, Any]:
        return dict(self.infos[slot]) if self.infos else {}

    def tell(self, progress: float, mean_return: float | None) -> None:
        """A worker that is collecting hears it before its next chunk."""
        self._told, workers = [("tell", (progress, mean_return))], range(self.pool.count)
        self._untold = set(itertools.filterfalse(self.pool.is_idle, workers))
        self.pool.ask(lambda _: self._told[0], filter(self.pool.is_idle, workers))

    def _ask_first(self, name: str, *arguments: Any) -> Any:
        return self.pool.ask(lambda _: (name, arguments), [0])[0]

    def statistics(self) -> list[Any]:
        return self._ask_first("statistics") if NORMALISERS & self.traits.classes else []

    def find_method(self, name: str) -> Any:
        if not self._ask_first("has_method", name):
            return None
        return lambda *arguments: self._ask_first("call_method", name, arguments)

    def reach(self, slot: int, *how: Any) -> Any:
        """As `envs.reach.reach`. A worker that is restarted has what was set set again."""
        index = next(i for i, share in enumerate(self.shares) if slot in share)
        call = "reach", (slot, *how)
        (found,) = raised(self.pool.ask(lambda _: call, [index]))
        if how[0] == "set":
            self._assigned[index][slot, how[1]] = call
        return found

    def close(self) -> None:
        self.pool.close()


def _check(source: Any, slots: int, workers: int) -> None:
    if is_instance(source):
        raise SettingError(
            "Workers make their own environments, and this one is already made. Pass a registered "
            "id or a function that makes one."
        )
    if slots < workers:
        raise SettingError(f"n_envs={slots} leaves some of {workers} workers with nothing to do.")
    if isinstance(source, str):
        find_spec(source)


def registered_specs() -> list[bytes]:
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
