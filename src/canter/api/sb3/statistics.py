"""A VecNormalize's options and statistics as plain data: from a live one, our file, or SB3's."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from canter.api.sb3 import inert
from canter.core.errors import FormatError, MissingFileError, SettingError, warn
from canter.core.records import CLIP, State
from canter.core.spaces import Layout, space_to_state
from canter.data.normaliser import EPSILON
from canter.envs.interface import layers
from canter.run import archive
from canter.run.folder import check_path

KIND = "vecnormalize"
_OPTIONS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")


def find(env: Any) -> Any:
    """The outermost VecNormalize, ours or SB3's; or None."""
    names = ((x, [cls.__name__ for cls in type(x).__mro__]) for x in layers(env))
    return next((x for x, own in names if "VecNormalize" in own), None)


def _by_key(rms: Any) -> dict[Any, Any]:
    return rms if isinstance(rms, dict) else {} if rms is None else {None: rms}


def _described(own: dict[str, Any], space: Any, fields: Any) -> State:
    def moments(rms: Any) -> State:
        found = {name: np.array(fields(rms)[name], np.float64) for name in ("mean", "var", "count")}
        if not all(np.isfinite(x).all() for x in found.values()) or (found["var"] < 0).any():
            raise ValueError("its statistics are not finite")
        return found

    options = {name: np.asarray(own[name], float).item() for name in _OPTIONS}
    options |= {name: bool(options[name]) for name in _OPTIONS[:3]}
    keys = own.get("norm_obs_keys")
    return {
        "options": options | {"norm_obs_keys": keys and list(keys)},
        "space": space_to_state(space),
        "observations": [[key, moments(x)] for key, x in _by_key(own.get("obs_rms")).items()],
        "returns": moments(own["ret_rms"]),
    }


def describe(live: Any) -> State:
    return _described(vars(live), live.observation_space, vars)


def give(live: Any, saved: State) -> None:
    ours = _by_key(vars(live).get("obs_rms"))
    pairs = [(ours[key], moments) for key, moments in saved["observations"] if key in ours]
    for rms, moments in (*pairs, (live.ret_rms, saved["returns"])):
        rms.mean, rms.var = moments["mean"].copy(), moments["var"].copy()
        rms.count = float(moments["count"])


def is_blank(live: Any) -> bool:
    """It has seen no more than a few resets, and has been given nothing."""
    counts = (rms.count for rms in _by_key(vars(live).get("obs_rms")).values())
    return live.ret_rms.count < 1 and max(counts, default=0) < 4 * live.num_envs


def difference(live: Any, saved: State, *, counts: bool) -> str | None:
    """In what it makes of observations."""
    now = describe(live)
    for name in "norm_obs", "norm_obs_keys", "clip_obs":
        if now["options"][name] != saved["options"][name]:
            return f"{name}={now['options'][name]}, not {saved['options'][name]}"
        if not saved["options"]["norm_obs"]:
            return None
    seen, learnt = (x["observations"][0][1]["count"] for x in (now, saved))
    return (
        f"the statistics of {seen:,.0f} steps, not {learnt:,.0f}"
        if counts and seen < learnt / 2
        else None
    )


def read(given: Any) -> State:
    path = Path(check_path("The statistics' path", given))
    if not path.is_file():
        raise MissingFileError(f"There are no statistics at {path}.")
    if zipfile.is_zipfile(path):
        return archive.read(path, KIND)
    try:
        own = inert.plain(inert.loads(path.read_bytes()).state)
        return _described(
            own, inert.space(own["observation_space"]), lambda x: inert.plain(x.state)
        )
    except Exception as error:  # each parser has errors of its own, and all mean the same
        raise FormatError(
            f"{path} is damaged, or was not saved by a VecNormalize "
            f"({type(error).__name__}: {error})."
        ) from None


def as_normalize(saved: State, observations: Layout) -> tuple[dict[str, Any], dict[str, Any]]:
    """The value of the setting `normalize` that does the same, and its statistics."""
    options = saved["options"]
    arrays: dict[str, Any] = {}
    if options["norm_reward"] and options["clip_reward"] != CLIP:
        warn(f"Scaled rewards will be clipped at {CLIP:g}, not at {options['clip_reward']:g}.")
    places = {leaf.path: (index, leaf) for index, leaf in enumerate(observations.leaves)}
    owners = {"return": saved["returns"]}
    for key, moments in saved["observations"] if options["norm_obs"] else ():
        index, leaf = places.get(() if key is None else (key,), (None, None))
        if (
            leaf is None
            or leaf.shape != moments["mean"].shape
            or leaf.shape != moments["var"].shape
        ):
            raise SettingError("vec_normalize has the statistics of another observation space.")
        if len(leaf.shape) == 3:
            raise SettingError(
                "normalize does not apply to images. Wrap the environment with VecNormalize.load, "
                "and leave vec_normalize out."
            )
        owners[f"observation.{index}"] = moments
    for owner, moments in owners.items():
        variance = moments["var"] + (options["epsilon"] - EPSILON)
        values = {"mean": moments["mean"], "variance": variance, "count": int(moments["count"])}
        arrays |= {f"{owner}.{name}": np.asarray(value) for name, value in values.items()}
    names = "norm_obs", "norm_reward", "clip_obs", "norm_obs_keys"
    return {name: options[name] for name in names[: 4 if options["norm_obs"] else 2]}, arrays
