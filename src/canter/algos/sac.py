"""Soft actor-critic (Haarnoja et al. 2018), with Stable-Baselines3's defaults.

Discrete actions follow Christodoulou 2019. Quantile critics give TQC (Kuznetsov et al. 2020), and
dropout with layer norm gives DroQ (Hiraoka et al. 2022).
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.algos import fields, replay_config
from canter.algos.bundle import Hyper
from canter.algos.commitment import Committing, committed
from canter.algos.descent import Descent
from canter.algos.off_policy import SKIPPED, Minibatch, OffPolicy
from canter.core import seeds
from canter.core.errors import SettingError
from canter.core.records import Progress
from canter.core.settings import flag, real, setting, whole
from canter.core.spaces import Layout
from canter.nets.actors import ActorPolicy, CategoricalHead, SquashedHead, count_continuous
from canter.nets.inputs import Inputs
from canter.nets.layers import Initialiser
from canter.nets.options import FEED_FORWARD, SoftOptions
from canter.nets.q_network import count_choices
from canter.nets.weights import Packing
from canter.ops.devices import Devices
from canter.ops.losses import quantile_huber

# Of the largest entropy that the legal actions allow. docs/benchmarks.md has the measurements.
DISCRETE_ENTROPY_SHARE = 0.7


def _ent_coef(name: str, value: Any) -> float | str:
    if not isinstance(value, str):
        return real(0)(name, value)
    _first_temperature(value)
    return value


def _first_temperature(value: str) -> float:
    try:
        first = 1.0 if value == "auto" else float(value.removeprefix("auto_"))
    except ValueError:
        first = math.nan
    if not value.startswith("auto") or not 0 < first < math.inf:
        raise SettingError(f"ent_coef must be a number, 'auto', or like 'auto_0.1', not {value!r}.")
    return first


@dataclass(frozen=True)
class SACConfig(Committing):
    policy: str = fields.policy(FEED_FORWARD)
    action_noise: Any = replay_config.action_noise()
    ent_coef: float | str = setting(
        "auto",
        _ent_coef,
        "The temperature: a number, 'auto', or 'auto_X' to learn it from X.",
        fixed=True,
    )
    target_entropy: float | str = setting(
        "auto",
        lambda name, value: value if value == "auto" else real()(name, value),
        "What a learnt temperature aims at. 'auto' is minus the size of a Box action, or "
        f"{DISCRETE_ENTROPY_SHARE} log(number of legal actions).",
        fixed=True,
    )
    target_update_interval: int = replay_config.target_update_interval(1)
    policy_delay: int = replay_config.policy_delay(1)
    top_quantiles_to_drop_per_net: int = setting(
        2, whole(0), "With n_quantiles: how many of the highest a target leaves out.", fixed=True
    )
    use_sde: bool = fields.use_sde()
    sde_sample_freq: int = fields.sde_sample_freq()
    use_sde_at_warmup: bool = setting(False, flag, "gSDE, not random actions, fills the replay.")
    use_masking: bool | None = fields.use_masking()
    asynchronous: bool = setting(
        False, flag, "Workers keep collecting during updates, as in Ape-X.", fixed=True
    )
    max_policy_lag: int = fields.max_policy_lag(4)
    publish_interval: int = fields.publish_interval()
    replay_shards: int = replay_config.replay_shards()
    policy_kwargs: SoftOptions = fields.policy_kwargs(SoftOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        options = self.policy_kwargs
        if not self.asynchronous:
            self.refuse(
                ("max_policy_lag", "publish_interval", "replay_shards"), "asynchronous=True"
            )
        if not self.use_sde:
            self.refuse(("sde_sample_freq", "use_sde_at_warmup"), "use_sde=True")
            options.refuse(("log_std_init", "use_expln", "clip_mean"), "use_sde=True")
        if self.use_sde_at_warmup:
            self.refuse(["prefill"], "use_sde_at_warmup=False")
        if not isinstance(self.ent_coef, str):
            self.refuse(["target_entropy"], "ent_coef='auto'")
        if options.n_quantiles is None:
            self.refuse(["top_quantiles_to_drop_per_net"], "n_quantiles in policy_kwargs")
        elif self.top_quantiles_to_drop_per_net >= options.n_quantiles:
            raise SettingError("top_quantiles_to_drop_per_net must be less than n_quantiles.")

    def hyperparameters(self, progress: Progress) -> dict[str, float]:
        return {**super().hyperparameters(progress), "tau": self.tau}

    def gates(self, done: Any) -> dict[str, Any]:
        periods = {"actor": self.policy_delay, "target": self.target_update_interval}
        return {name: (done + 1) % every == 0 for name, every in periods.items() if every > 1}

    @property
    def hold_noise(self) -> int:
        return self.sde_sample_freq

    @property
    def scripted_start(self) -> bool:
        return not self.use_sde_at_warmup


class SoftActorCritic:
    plain = ("ent_coef",)

    def __init__(self, config: SACConfig, policy: ActorPolicy) -> None:
        self.policy, self.needs_key = policy, config.policy_kwargs.dropout_rate > 0
        self._config, self._quantiles = config, config.policy_kwargs.n_quantiles
        self.packings: dict[str, Any] = {
            "actor": policy.packing,
            "critic": policy.critics,
            "critic_target": policy.critics,
        }
        policy.temperature = None if isinstance(config.ent_coef, str) else config.ent_coef
        if isinstance(config.ent_coef, str):
            first = np.log([_first_temperature(config.ent_coef)]).astype(np.float32)
            self.packings["ent_coef"] = Packing({"log": first})

    def noise(self, rows: int) -> tuple[tuple[int, ...], ...]:
        return ((2, rows, self.policy.size),) if self.policy.continuous else ()

    def _look(
        self, actor: Array, critic: Array, floats: list[Array], mask: Any, normal: Any, key: Any
    ) -> tuple[Array, Array]:
        """The critics' atoms for what the actor would do, [critic, N, atom], and its entropy.

        For Box actions both come from one sample. For Discrete ones they are exact.
        """
        head, latent = self.policy.latent(actor, floats)
        if self.policy.continuous:
            choice, log_prob = head.sample(latent, normal)
            return self.policy.judge(critic, actor, floats, choice, key=key), -log_prob
        log_probs = head.log_probs(latent, mask)
        values = self.policy.judge(critic, actor, floats, None, key=key).min(0, keepdims=True)
        probs = jnp.exp(log_probs)
        return (probs * values).sum(-1, keepdims=True), -(probs * log_probs).sum(-1)

    def _pessimistic(self, atoms: Array) -> Array:
        """[N, atom]: the lowest critic, or all critics' quantiles without the highest."""
        if not self._quantiles:
            return atoms.min(0)
        pooled = jnp.sort(atoms.swapaxes(0, 1).reshape(atoms.shape[1], -1), axis=1)
        return pooled[
            :, : len(atoms) * (self._quantiles - self._config.top_quantiles_to_drop_per_net)
        ]

    def _wanted_entropy(self, mask: Any) -> Any:
        given, policy = self._config.target_entropy, self.policy
        if policy.continuous:
            return -policy.size if given == "auto" else given
        most = jnp.log(policy.noise[0].shape[0] if mask is None else mask.sum(-1))
        return DISCRETE_ENTROPY_SHARE * most if isinstance(given, str) else jnp.minimum(given, most)

    def step(
        self, descent: Descent, batch: Minibatch, hyper: Hyper
    ) -> tuple[dict[str, Array], Array]:
        policy, data, weights = self.policy, batch.data, dict(descent.weights)
        now = policy.inputs(data.observation.leaves, batch.params)
        after = policy.inputs(data.next_observation.leaves, batch.params)
        keys = [None] * 3 if batch.key is None else jax.random.split(batch.key, 3)
        normals = batch.noise[0] if policy.continuous else (None, None)
        learnt = "ent_coef" in weights
        alpha = jnp.exp(weights["ent_coef"][0]) if learnt else jnp.float32(self._config.ent_coef)

        # y = r + discount * (Q'(s', a') + alpha * H(pi(s')))
        actor, mask = weights["actor"], data.next_observation.mask
        atoms, entropy = self._look(
            actor, weights["critic_target"], after, mask, normals[0], keys[0]
        )
        soft = self._pessimistic(atoms) + alpha * entropy[:, None]
        target = data.reward[:, None] + data.discount[:, None] * soft

        def critic_loss(critic: Array) -> tuple[Array, Array]:
            taken = policy.to_choice(data.action)
            found = policy.judge(
                critic, actor, now, taken if policy.continuous else None, key=keys[1]
            )
            if not policy.continuous:
                found = (found * jax.nn.one_hot(taken, found.shape[-1])).sum(-1, keepdims=True)
            errors = found.mean(-1) - target.mean(-1)
            rows = 0.5 * (errors**2).sum(0)
            if self._quantiles:
                rows = quantile_huber(found, target).mean((0, 2))
            return (batch.weights * rows).mean(), jnp.abs(errors).mean(0)

        def actor_loss(actor: Array) -> tuple[Array, Array]:
            critic, mask = descent.weights["critic"], data.observation.mask  # as just updated
            atoms, entropy = self._look(actor, critic, now, mask, normals[1], keys[2])
            value = atoms.mean((0, 2)) if self._quantiles else atoms.min(0)[:, 0]
            return -(value + alpha * entropy).mean(), entropy

        def improve() -> tuple:
            value, entropy = descent.minimise("actor", actor_loss, hyper)
            if not learnt:
                return value, entropy.mean(), SKIPPED
            excess = (entropy - self._wanted_entropy(data.observation.mask)).mean()
            tuned, _ = descent.minimise("ent_coef", lambda log: (log[0] * excess, None), hyper)
            return value, entropy.mean(), tuned

        critic_value, errors = descent.minimise("critic", critic_loss, hyper)
        found = descent.when(batch.gates.get("actor", True), improve, (SKIPPED,) * 3)
        descent.follow("critic", hyper["tau"] * batch.gates.get("target", True))
        terms = dict(zip(("actor_loss", "entropy", "ent_coef_loss"), found))
        return {"critic_loss": critic_value, **terms, "ent_coef": alpha}, errors


def assemble(
    config: SACConfig,
    observations: Layout,
    actions: Layout,
    *,
    seed: int,
    normalize: bool,
    devices: Devices,
) -> OffPolicy:
    options = config.policy_kwargs
    head: Any
    if (
        len(actions.leaves) == 1
        and not actions.leaves[0].is_numbers
        and not actions.leaves[0].shape
    ):
        size, head = count_choices(actions, "SAC"), CategoricalHead
        config.refuse(("use_sde", "action_noise"), "continuous actions")
        options.refuse(["n_quantiles"], "continuous actions")
        if not isinstance(wanted := config.target_entropy, str) and not 0 < wanted < math.log(size):
            raise SettingError(
                f"target_entropy must be between 0 and log({size}) = {math.log(size):.3f}, the "
                f"least and the most that {size} actions allow, not {wanted}."
            )
    else:
        size = count_continuous(actions, "SAC", ", or a Discrete")
        head = functools.partial(SquashedHead, options=options, sde=config.use_sde)
    policy = config.policy_class(
        config.policy,
        Inputs(observations, normalize, options.normalize_images),
        actions,
        options,
        Initialiser(seeds.generator(seed, seeds.Stream.WEIGHTS), orthogonal=False),
        make_head=head,
        size=size,
        widths=(256, 256),
        atoms=options.n_quantiles or 1,
        norm=bool(config.param_noise),
    )
    return OffPolicy(config, committed(config, SoftActorCritic(config, policy), seed), devices)
