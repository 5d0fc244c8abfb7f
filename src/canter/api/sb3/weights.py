"""From the names and layouts of SB3's PyTorch weights to Canter's."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.core.spaces import Layout, Leaf

Named = dict[str, np.ndarray]


def linear_layers(theirs: Mapping[str, Any], prefix: str) -> list[str]:
    """The names of a Sequential's layers that have weights, in order."""
    pattern = re.compile(rf"({re.escape(prefix)}\.\d+)\.weight")
    return [found[1] for found in map(pattern.fullmatch, theirs) if found]


def widths(theirs: Mapping[str, Any], prefix: str) -> list[int]:
    return [len(theirs[f"{name}.weight"]) for name in linear_layers(theirs, prefix)]


def count_critics(theirs: Mapping[str, Any]) -> int:
    return next(n for n in itertools.count() if f"critic.qf{n}.0.weight" not in theirs)


class Translation:
    """`ours` has the result, and `used` the names that went into it."""

    def __init__(self, theirs: Mapping[str, Any], saved: Layout, seen: Layout) -> None:
        """`saved` is the space that SB3 saw, and `seen` the environment's own."""
        self._theirs, self._saved, self._seen = theirs, saved, seen
        self.ours: Named = {}
        self.used: set[str] = set()

    def _take(self, name: str) -> np.ndarray:
        self.used.add(name)
        return self._theirs[name]

    def _dense(self, target: str, *sources: str, rows: Any = None) -> None:
        """Several sources stand side by side. `rows` has the places of the first inputs."""
        weight = np.concatenate([self._take(f"{source}.weight") for source in sources]).T
        if rows is not None:
            weight = np.concatenate([weight[rows], weight[len(rows) :]])
        self.ours[f"{target}.weight"] = weight
        self.ours[f"{target}.bias"] = np.concatenate([self._take(f"{x}.bias") for x in sources])

    def _cnn(self, target: str, source: str, leaf: Leaf) -> np.ndarray:
        for index, layer in enumerate(linear_layers(self._theirs, f"{source}.cnn")):
            kernels = self._take(f"{layer}.weight")
            self.ours[f"{target}.convs.{index}.weight"] = kernels.transpose(2, 3, 1, 0)
            self.ours[f"{target}.convs.{index}.bias"] = self._take(f"{layer}.bias")
        outputs, inputs = self._theirs[f"{source}.linear.0.weight"].shape
        rows = np.arange(inputs).reshape(len(kernels), -1).T.ravel()  # channels go last
        self._dense(f"{target}.dense", f"{source}.linear.0", rows=rows)
        return np.arange(outputs)

    def _encoder(self, target: str | None, source: str) -> np.ndarray:
        """Returns, for each of our features, its place among theirs."""
        places, at, order = {}, 0, [leaf.path for leaf in self._seen.leaves]
        for leaf in self._saved.leaves:
            own = ".".join([source, *(f"extractors.{key}" for key in leaf.path)])
            index = order.index(leaf.path)
            if f"{own}.cnn.0.weight" in self._theirs:
                found = self._cnn(f"{target}.cnns.{index}", own, leaf)
            elif self._seen.leaves[index].shape != leaf.shape:  # SB3 turned this image
                found = np.arange(leaf.size).reshape(leaf.shape).transpose(1, 2, 0).ravel()
            else:
                found = np.arange(leaf.size if leaf.is_numbers else leaf.counts.sum())
            places[index], at = at + found, at + len(found)
        for name in [name for name in self.ours if name.startswith("None.")]:
            del self.ours[name]
        return np.concatenate([places[index] for index in sorted(places)])

    def _network(
        self, rows: np.ndarray, hidden: str, layers: list[str], head: str, *last: str
    ) -> None:
        for index, layer in enumerate(layers):
            self._dense(f"{hidden}.layers.{index}", layer, rows=None if index else rows)
        self._dense(head, *last, rows=None if layers else rows)

    def actor_critic(self, shared: bool) -> None:
        theirs = self._theirs
        actor = critic = self._encoder("encoder", "features_extractor")
        self._encoder(None, "pi_features_extractor")  # always the same module
        if shared:
            self._encoder(None, "vf_features_extractor")
        else:
            critic = self._encoder("critic_encoder", "vf_features_extractor")
        for rows, ours, own, head, last in (
            (actor, "actor", "policy_net", "action.dense", "action_net"),
            (critic, "critic", "value_net", "value", "value_net"),
        ):
            self._network(rows, ours, linear_layers(theirs, f"mlp_extractor.{own}"), head, last)
        if "log_std" in theirs:
            self._log_std("action.log_std", "log_std", actor, "mlp_extractor.policy_net")

    def _log_std(self, target: str, source: str, rows: np.ndarray, hidden: str) -> None:
        found = self._take(source)
        bare = found.ndim == 2 and not linear_layers(self._theirs, hidden)  # gSDE on the features
        self.ours[target] = found[rows] if bare else found

    def _chain(self, name: str, body: str, head: str = "head") -> None:
        """A network whose head is the last layer of one Sequential."""
        *layers, last = linear_layers(self._theirs, f"{name}.{body}")
        rows = self._encoder(f"{name}.encoder", f"{name}.features_extractor")
        self._network(rows, f"{name}.hidden", layers, f"{name}.{head}", last)

    def q_networks(self) -> None:
        for name in "q_net", "q_net_target":
            self._chain(name, "q_net")

    def deterministic_actors(self) -> None:
        for name in "actor", "actor_target":
            self._chain(name, "mu", "head.dense")

    def soft_actor(self) -> None:
        theirs, rows = self._theirs, self._encoder("actor.encoder", "actor.features_extractor")
        last = ["actor.mu.0" if "actor.mu.0.weight" in theirs else "actor.mu"]
        if "actor.log_std" in theirs:
            self._log_std("actor.head.log_std", "actor.log_std", rows, "actor.latent_pi")
        else:
            last.append("actor.log_std")
        layers = linear_layers(theirs, "actor.latent_pi")
        self._network(rows, "actor.hidden", layers, "actor.head.dense", *last)

    def critics(self, shared: bool) -> None:
        for name in "critic", "critic_target":
            rows = self._encoder(
                None if shared else f"{name}.encoder", f"{name}.features_extractor"
            )
            for index in range(count_critics(self._theirs)):
                *layers, last = linear_layers(self._theirs, f"{name}.qf{index}")
                self._network(rows, f"{name}.hidden.{index}", layers, f"{name}.heads.{index}", last)


def translate(
    algorithm: str, theirs: Mapping[str, Any], saved: Layout, seen: Layout, shared: bool
) -> Named:
    work = Translation(theirs, saved, seen)
    if algorithm in ("PPO", "A2C"):
        work.actor_critic(shared)
    elif algorithm == "DQN":
        work.q_networks()
    else:
        (work.soft_actor if algorithm == "SAC" else work.deterministic_actors)()
        work.critics(shared)
    if "log_ent_coef" in theirs:
        work.ours["ent_coef.log"] = theirs["log_ent_coef"]
    if left := [name for name in theirs if name not in work.used and name != "log_ent_coef"]:
        raise ValueError(f"it has the weights {left[0]}, which SB3's own policies have not")
    return work.ours
