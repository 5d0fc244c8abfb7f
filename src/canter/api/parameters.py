"""A model's arrays under their names, for `get_parameters` and `set_parameters`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.core.errors import SettingError, SettingTypeError, brief, suggestion
from canter.nets.weights import Packing
from canter.run.trainer import Trainer

Parameters = dict[str, dict[str, np.ndarray]]
Packings = list[tuple[str, Packing]]  # each network's, after the prefix of its names

_OPTIMISER = "policy.optimizer"


def get_parameters(trainer: Trainer, packings: Packings) -> Parameters:
    weights = {
        prefix + name: array
        for (prefix, packing), flat in zip(packings, trainer.weights)
        for name, array in packing.named(flat).items()
    }
    optimiser = {str(index): np.array(array) for index, array in enumerate(trainer.optimiser)}
    groups = {"policy": weights, _OPTIMISER: optimiser}
    if trainer.normaliser:
        groups["normalize"] = trainer.normaliser.statistics()
    return groups


def set_parameters(trainer: Trainer, packings: Packings, given: Any, exact_match: bool) -> None:
    """All is checked before anything changes."""
    groups = get_parameters(trainer, packings)
    _check_names(given, groups, "The parameters", exact_match, optional=_OPTIMISER)
    for group, arrays in given.items():
        _check_names(arrays, groups[group], f"The parameters[{group!r}]", exact_match)
        for name, array in arrays.items():
            groups[group][name] = _like(groups[group][name], array, f"{group}/{name}")
    if trainer.normaliser:
        trainer.normaliser.set_statistics(groups["normalize"])
    trainer.optimiser = tuple(groups[_OPTIMISER].values())
    trainer.set_weights(
        tuple(packing.pack(groups["policy"], prefix) for prefix, packing in packings)
    )


def _check_names(
    given: Any, known: Mapping[str, Any], what: str, exact: bool, optional: str = ""
) -> None:
    if not isinstance(given, Mapping):
        raise SettingTypeError(f"{what} must be a dict, as get_parameters gives: {brief(given)}.")
    for name in given:
        if name not in known:
            raise SettingError(f"{what} have the unknown name {name!r}. {suggestion(name, known)}")
    missing = [name for name in known if name not in given and name != optional]
    if exact and missing:
        raise SettingError(f"{what} lack {missing[0]!r}. To set only some, use exact_match=False.")


def _like(present: np.ndarray, given: Any, name: str) -> np.ndarray:
    array = np.asarray(given)
    if array.shape != present.shape:
        raise SettingError(f"The parameter {name} has shape {array.shape}, not {present.shape}.")
    with np.errstate(all="ignore"):
        cast = array.astype(present.dtype) if array.dtype.kind in "biuf" else np.array(np.nan)
    if not np.isfinite(cast).all():
        raise SettingError(f"The parameter {name} must hold finite numbers.")
    return cast
