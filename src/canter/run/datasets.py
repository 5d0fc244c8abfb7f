"""Reading demonstrations: Minari data sets, `canter rollout`'s folders, and D4RL's arrays."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import (
    CanterError,
    FormatError,
    MissingFileError,
    MissingPackageError,
    SpaceError,
    brief,
    nearest,
    warn,
)
from canter.core.records import Arrays
from canter.core.settings import Absent, Opaque
from canter.core.spaces import Layout
from canter.data.dataset import Dataset
from canter.envs.values import VALUE_ERRORS, numeric, read, read_flags

FIELDS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
_ROUNDING = 1e-4  # of a Box's width, by which a recorded action may be outside it


def own_spaces(source: Any) -> tuple[Any, Any] | None:
    """Those that a Minari data set declares."""
    with _opened(source) as (found, _):
        if isinstance(found, Mapping):
            return None
        return found.observation_space, found.action_space


def read_dataset(source: Any, observations: Layout, actions: Layout) -> Dataset:
    with _opened(source) as (found, name):
        try:
            reader = _from_arrays if isinstance(found, Mapping) else _from_minari
            dataset = reader(found, observations, actions)
            return dataset._replace(actions=tuple(_bounded(actions, dataset.actions)))
        except VALUE_ERRORS as error:
            raise type(error)(
                f"{name} has {error}. Fix the data, or give its own spaces."
            ) from None


@contextlib.contextmanager
def _opened(source: Any) -> Iterator[tuple[Any, str]]:
    """A mapping of arrays, or Minari's storage or data set; and its name in messages."""
    if isinstance(source, Absent):
        source()
    if not isinstance(source, str | os.PathLike):
        yield source.value if isinstance(source, Opaque) else source, "The data set"
        return
    path = Path(source).expanduser()
    if not path.exists():
        raise MissingFileError(
            f"There is no data set at {path}. For one of Minari's, pass minari.load_dataset(id)."
        )
    try:
        with contextlib.ExitStack() as stack:
            yield _open(path, stack), f"The data set {path}"
    except CanterError:
        raise
    except ModuleNotFoundError:
        raise MissingPackageError(f'Reading {path} needs: pip install "canter[minari]"') from None
    except (
        OSError,
        ValueError,
        LookupError,
        AssertionError,
        TypeError,
        zipfile.BadZipFile,
    ) as error:
        raise FormatError(
            f"{path} is damaged, or is no Minari folder, .npz or HDF5 file of plain arrays "
            f"({type(error).__name__}: {error})."
        ) from None


def _open(path: Path, stack: contextlib.ExitStack) -> Any:
    if path.is_dir():
        folder = path / "data" if (path / "data").is_dir() else path
        declared = json.loads((folder / "metadata.json").read_bytes())
        if not {"observation_space", "action_space"} <= declared.keys():
            raise FormatError(
                f"{path} declares no spaces, and Canter makes no environment on a file's word. If "
                "you trust it, open it with Minari and pass the data set."
            )
        from minari.dataset.minari_storage import MinariStorage

        return MinariStorage.read(folder)
    if zipfile.is_zipfile(path):
        return stack.enter_context(np.load(path, allow_pickle=False))
    import h5py

    return stack.enter_context(h5py.File(path, "r"))


def _field(arrays: Mapping[str, Any], name: str, layout: Layout | None = None) -> list[np.ndarray]:
    """A nested space's leaves are in nested groups, or under names like "observations/goal"."""
    leaves = []
    for path in [leaf.path for leaf in layout.leaves] if layout else [()]:
        flat = "/".join(map(str, (name, *path)))
        found: Any = arrays
        try:
            for key in [flat] if flat in arrays else (name, *path):
                found = found[key]
        except (LookupError, TypeError, ValueError) as error:
            if flat in arrays:
                raise SpaceError(f"{flat!r}, which is no plain array ({error})") from None
            match = nearest(flat, set(map(str, arrays)) - set(FIELDS))
            raise SpaceError(f"no {flat!r}{f' (only {match!r})' * bool(match)}") from None
        leaves.append(np.atleast_1d(numeric(found, repr(flat))))
    return leaves


def _checked(layout: Layout, leaves: list[np.ndarray], name: str) -> Arrays:
    """A column of single numbers may have an axis too many or too few."""
    count = len(leaves[0])
    leaves = [
        x.reshape(count, *leaf.shape) if x.size == count and leaf.size == 1 else x
        for x, leaf in zip(leaves, layout.leaves)
    ]
    try:
        return read(layout, layout.join(leaves), (count,))
    except VALUE_ERRORS as error:
        raise type(error)(f"in {name!r} {error}") from None


def _scalars(rewards: Any, *flags: tuple[str, Any]) -> list[np.ndarray]:
    rewards = numeric(rewards, "'rewards'").astype(np.float64)
    if rewards.size != len(rewards):
        raise SpaceError(f"'rewards' of shape {rewards.shape}, where a step has one")
    if not (fits := np.abs(rewards.ravel()) <= np.finfo(np.float32).max).all():
        raise VALUE_ERRORS[1](f"a non-finite value in 'rewards', at step {fits.argmin()}")
    ends = (read_flags(np.ravel(x), repr(name), (len(rewards),)) for name, x in flags)
    return [rewards.ravel(), *ends]


def _from_arrays(arrays: Mapping[str, Any], observations: Layout, actions: Layout) -> Dataset:
    layouts = {"observations": observations, "next_observations": observations, "actions": actions}
    found = {name: _field(arrays, name, layouts.get(name)) for name in FIELDS}
    count = len(found["observations"][0])
    for name, leaves in found.items():
        if odd := [len(leaf) for leaf in leaves if len(leaf) != count]:
            raise SpaceError(f"{odd[0]:,} {name!r} and {count:,} 'observations'")
    if count == 0:
        raise SpaceError("no steps")
    seen, after, done = (_checked(layout, found[name], name) for name, layout in layouts.items())
    flags = [(name, found[name][0]) for name in ("terminals", "timeouts")]
    rewards, terminated, truncated = _scalars(found["rewards"][0], *flags)
    # Where the next step is not from the next observation, the recording broke off.
    declared = truncated | terminated
    for now, then in zip(seen, after):
        truncated[:-1] |= (now[1:] != then[:-1]).reshape(count - 1, now[0].size).any(1)
    if (breaks := int((truncated & ~declared).sum())) > max(count / 2, 10):
        warn(
            f"In {breaks:,} of the data set's {count:,} steps, next_observations is not the next "
            "row of observations, so each is an episode of its own. Unless the rows were "
            "shuffled on purpose, the arrays are out of step."
        )
    truncated[-1] = True
    truncated &= ~terminated
    finals = tuple(leaf[terminated | truncated] for leaf in after)
    return Dataset(seen, done, rewards, terminated, truncated, finals)


def _from_minari(data: Any, observations: Layout, actions: Layout) -> Dataset:
    for ours, space in (observations, data.observation_space), (actions, data.action_space):
        if not ours.matches(Layout(space, ours.role), exactly=ours is actions):
            raise SpaceError(f"the {ours.role} space {brief(space)}, not {brief(ours.space)}")
    if hasattr(data, "iterate_episodes"):
        episodes = map(vars, data.iterate_episodes())
    else:
        episodes = data.get_episodes(range(data.total_episodes))
    parts = []
    for episode in episodes:
        seen, done = (
            _checked(layout, list(map(np.asarray, layout.split(episode[name]))), name)
            for layout, name in ((observations, "observations"), (actions, "actions"))
        )
        flags = [(name, episode[name]) for name in ("terminations", "truncations")]
        rewards, terminated, truncated = _scalars(episode["rewards"], *flags)
        if not len(seen[0]) - 1 == len(done[0]) == len(rewards) > 0:
            counts = f"{len(seen[0])} 'observations', {len(done[0])} 'actions'"
            raise SpaceError(f"{counts} and {len(rewards)} 'rewards' in episode {episode['id']}")
        truncated[-1] |= not terminated[-1]
        ends = (terminated | truncated).nonzero()[0] + 1
        steps = [x[:-1] for x in seen], done, rewards, terminated, truncated & ~terminated
        parts.append((*steps, [x[ends] for x in seen]))
    if not parts:
        raise SpaceError("no episodes")
    return Dataset._make(
        np.concatenate(each)
        if isinstance(each[0], np.ndarray)
        else tuple(map(np.concatenate, zip(*each)))
        for each in zip(*parts)
    )


def _bounded(actions: Layout, leaves: Arrays) -> Iterator[np.ndarray]:
    for leaf, values in zip(actions.leaves, leaves):
        margin = np.nan_to_num(_ROUNDING * (np.float64(leaf.high) - leaf.low), posinf=0)
        outside = (values < leaf.low - margin) | (values > leaf.high + margin)
        if outside.any():
            raise SpaceError(f"in 'actions' the value {values[outside][0]}, outside {leaf.space}")
        yield values.clip(leaf.low, leaf.high).astype(leaf.dtype)
