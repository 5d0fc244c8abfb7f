"""A model that SB3 saved, as the state of one of ours. Nothing in the file is run."""

import contextlib
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.api.model import ALGORITHMS
from canter.api.saving import SavedModel, model_state
from canter.api.sb3 import inert, weights
from canter.api.sb3.saved_settings import Data, algorithm_of, settings_of
from canter.core.errors import CanterError, FormatError, warn
from canter.core.records import State
from canter.core.spaces import Layout, Leaf, replace_leaves
from canter.data.ring import Shape
from canter.run.archive import check_size

# The file of each optimiser, the weights that it trains, and our network that has them.
_OPTIMISERS = {
    "policy.optimizer.pth": ("q_net.", ""),
    "actor.optimizer.pth": ("actor.",),
    "critic.optimizer.pth": ("critic.",),
    "ent_coef_optimizer.pth": ("log_ent_coef",),
}


class Sb3Model(SavedModel):
    def __init__(self, path: Path, file: Any) -> None:
        self.path = path
        with self._importing(), zipfile.ZipFile(file) as archive:
            check_size(archive, path)
            self._data = data = Data(json.loads(archive.read("data")))
            self._algorithm = algorithm_of(data)
            names = [name for name in archive.namelist() if name.endswith(".pth")]
            self._files = {name: inert.tensors(archive.read(name)) for name in names}
            self._theirs = self._files["policy.pth"] | self._files.get("pytorch_variables.pth", {})
            self._theirs.pop("ent_coef_tensor", None)
            self._saw = Layout(inert.space(data.get("observation_space")), "observation")
            self._does = Layout(inert.space(data.get("action_space")), "action")
            fields = ALGORITHMS[self._algorithm]._arguments.fields
            self._values = settings_of(self._algorithm, data, self._theirs, fields)
            # SB3 turns images channels first, and so the environment's most likely had them last.
            usual = (
                spaces.Box(0, 255, x.turned_shape, np.uint8)
                if x.is_image and x.channels_first
                else x.space
                for x in self._saw.leaves
            )
            state = self._state(Layout(replace_leaves(self._saw.space, usual), "observation"))
        super().__init__(path, state)

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            text = str(error).removeprefix(f"{self.path} ").rstrip(".")
            raise FormatError(f"{self.path} {text}{'.' * (chr(10) not in text)}") from None
        except Exception as error:  # each parser has errors of its own, and all mean the same
            cause = error if isinstance(error, CanterError) else f"{type(error).__name__}: {error}"
            raise FormatError(
                f"{self.path} is an SB3 model that is damaged, or cannot be imported ({cause})."
            ) from None

    def adapt(self, observations: Layout) -> None:
        """The environment may have its images either way round, and its keys in any order."""
        theirs = {leaf.path: leaf for leaf in self._saw.leaves}

        def fits(leaf: Leaf) -> bool:
            saw = theirs[leaf.path]
            turned = saw.is_image and leaf.is_image and leaf.shape == saw.turned_shape
            return turned or Layout(leaf.space, "").matches(Layout(saw.space, ""), exactly=True)

        same = observations.matches(self.observations, exactly=True)
        alike = theirs.keys() == {leaf.path for leaf in observations.leaves}
        if not same and alike and all(map(fits, observations.leaves)):
            with self._importing():
                super().__init__(self.path, self._state(observations))

    def _state(self, seen: Layout) -> State:
        data, cls = self._data, ALGORITHMS[self._algorithm]
        model: Any = cls._bare(*cls._arguments.split(self._values), seen, self._does)
        self._shared = getattr(
            model._algorithm.config.policy_kwargs, "share_features_extractor", False
        )
        model.set_parameters({"policy": self._translated(self._theirs, seen)})
        self._give_optimiser(model, seen)
        progress, shape = model._trainer.progress, Shape(seen, self._does, 1)
        progress.steps = progress.lifetime = int(data.get("num_timesteps"))
        progress.budget = int(data.get("_total_timesteps") or 0)
        progress.updates = progress.gradient_steps = int(data.get("_n_updates") or 0)
        model._trainer.store.set_state(model._algorithm.make_store(model.seed, shape).get_state())
        model._masked = "maskable" in inert.origin(data.get("policy_class"))
        return model_state(model) | {"vec_normalize": {} if self._was_normalised() else None}

    def _translated(self, theirs: Any, seen: Layout) -> weights.Named:
        return weights.translate(self._algorithm, theirs, self._saw, seen, self._shared)

    def _was_normalised(self) -> bool:
        """An off-policy file has a raw observation in any case. There it shows only by a last
        observation outside the space."""
        if self._algorithm in ("PPO", "A2C"):
            return self._data.entries.get("_last_original_obs") is not None
        if (last := self._data.get("_last_obs")) is None:
            return False
        pairs = [x for x in zip(self._saw.leaves, self._saw.split(last)) if x[0].is_float]
        return any(((x < leaf.low - 1e-3) | (x > leaf.high + 1e-3)).any() for leaf, x in pairs)

    def _give_optimiser(self, model: Any, seen: Layout) -> None:
        """Adam's and RMSProp's moments are laid out as the weights are."""
        moments: dict[int, Any] = {}  # by the identity of their weights
        counts = []
        for file, prefixes in _OPTIMISERS.items():
            if file not in self._files:
                continue
            prefix = next(x for x in prefixes if any(name.startswith(x) for name in self._theirs))
            skipped = (
                "features_extractor"
                if prefix == "critic." and self._shared and self._algorithm == "SAC"
                else "\0"
            )
            own = (
                x
                for name, x in self._theirs.items()
                if name.startswith(prefix) and skipped not in name
            )
            trained, states = list(dict.fromkeys(map(id, own))), self._files[file]["state"]
            moments |= {trained[index]: state for index, state in states.items()}
            counts.append(max((int(state.get("step", 0)) for state in states.values()), default=0))
        if not moments:
            return
        kinds = [
            x for x in ("exp_avg", "exp_avg_sq", "square_avg") if x in next(iter(moments.values()))
        ]
        found = [
            self._translated(
                {k: moments.get(id(x), {}).get(kind, 0 * x) for k, x in self._theirs.items()}, seen
            )
            for kind in kinds
        ]
        networks = [x for x in model._algorithm.packings if not x[0].endswith("_target.")]
        arrays: list[Any] = []
        for (name, packing), count in zip(networks, counts):
            arrays += [np.int32(count)] * (len(kinds) == 2)  # only Adam counts its steps
            arrays += [packing.pack(each, name) for each in found]
        if [x.shape for x in arrays] == [x.shape for x in model._trainer.optimiser]:
            model.set_parameters(
                {"policy.optimizer": {str(i): x for i, x in enumerate(arrays)}}, False
            )
        else:
            warn("The state of this optimiser is not imported, so it starts afresh.")
