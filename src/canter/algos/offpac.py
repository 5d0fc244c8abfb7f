"""An off-policy actor-critic (Degris et al. 2012), with Retrace (Munos et al. 2016)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from canter.algos import fields, replay_config
from canter.algos.bundle import Hyper
from canter.algos.descent import Descent
from canter.algos.off_policy import Minibatch, OffPolicy
from canter.core import seeds
from canter.core.records import Progress
from canter.core.schedules import Schedule, schedule, value_at
from canter.core.settings import real, setting, whole
from canter.core.spaces import Layout
from canter.data.ring import Shape
from canter.data.views import EpisodesWithChances, Steps
from canter.nets.actors import ActorPolicy, CategoricalHead
from canter.nets.inputs import Inputs
from canter.nets.layers import Initialiser
from canter.nets.options import FEED_FORWARD, CriticOptions, OneCriticOptions
from canter.nets.q_network import count_choices
from canter.ops.averages import mean
from canter.ops.devices import Devices
from canter.ops.returns import retrace


@dataclass(frozen=True)
class OffPACConfig(replay_config.ReplayConfig):
    policy: str = fields.policy(FEED_FORWARD)
    learning_rate: Schedule = fields.learning_rate(1e-3)
    buffer_size: int = replay_config.buffer_size(20_000)
    batch_size: int = setting(4, whole(1), "Episodes in a minibatch.")
    tau: float = replay_config.tau(0.05)
    train_freq: int | tuple[int, str] = replay_config.train_freq(64)
    max_grad_norm: float | None = fields.max_grad_norm(10)
    retrace_lambda: float = setting(0.9, real(0, 1), "Retrace's λ.")
    rho_clip: float = setting(
        2.0, real(0, above=True), "The bound on the actor's importance weights."
    )
    ent_coef: Schedule = setting(0.01, schedule(real(0)), "Weight of the entropy bonus.")
    use_masking: bool | None = fields.use_masking()
    policy_kwargs: CriticOptions = fields.policy_kwargs(OneCriticOptions)

    keeps_chances = True

    def __post_init__(self) -> None:
        super().__post_init__()
        own = "prefill", "n_steps", "replay_buffer_class", "param_noise"
        self.refuse(own, "another algorithm: OffPAC needs whole episodes with their probabilities")

    def hyperparameters(self, progress: Progress) -> dict[str, float]:
        own = {"tau": self.tau, "lambda": self.retrace_lambda, "rho_clip": self.rho_clip}
        entropy = {"ent_coef": value_at("ent_coef", self.ent_coef, progress)}
        return super().hyperparameters(progress) | own | entropy

    @property
    def scripted_start(self) -> bool:
        return False

    def view(self, shape: Shape) -> Steps:
        return EpisodesWithChances()


class RetraceActorCritic:
    plain = ()

    def __init__(self, config: OffPACConfig, policy: ActorPolicy) -> None:
        self.policy, self.needs_key = policy, config.policy_kwargs.dropout_rate > 0
        critic: Any = policy.critics
        self.packings = {"actor": policy.packing, "critic": critic, "critic_target": critic}

    def noise(self, rows: int) -> tuple[tuple[int, ...], ...]:
        return ()

    def step(
        self, descent: Descent, batch: Minibatch, hyper: Hyper
    ) -> tuple[dict[str, Array], Array]:
        """Arrays are [episode, time], and those over actions have one more time and that axis."""
        policy, data, weights = self.policy, batch.data, dict(descent.weights)
        leaves, mask = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), data.observation)
        floats, shape = policy.inputs(leaves, batch.params), data.restart.shape
        choice, real_steps = policy.to_choice(data.action), data.valid.astype(jnp.float32)

        def taken(table: Array) -> Array:
            return (table[..., :-1, :] * jax.nn.one_hot(choice, table.shape[-1])).sum(-1)

        def average(rows: Array) -> Array:
            weighted = jnp.reshape(batch.weights, (-1, 1)) * rows
            return mean(weighted.ravel(), real_steps.ravel())

        def log_probs_of(actor: Array) -> Array:
            head, latent = policy.latent(actor, floats)
            return head.log_probs(latent, mask).reshape(*shape, -1)

        def values_of(critic: Array, key: Any = None) -> Array:
            found = policy.judge(critic, weights["actor"], floats, None, key=key)
            return found.reshape(len(found), *shape, -1)

        log_probs, old = log_probs_of(weights["actor"]), values_of(weights["critic_target"]).min(0)
        ratios = jnp.exp(jnp.minimum(taken(log_probs) - data.behaviour, 20))
        following = (jnp.exp(log_probs) * old).sum(-1)[:, 1:]
        traces = hyper["lambda"] * jnp.minimum(ratios, 1) * real_steps
        given = data.reward, data.discount, taken(old), following, traces
        returns = retrace(*(x.T for x in given)).T

        def critic_loss(critic: Array) -> tuple[Array, Array]:
            values = values_of(critic, batch.key)
            return average(((taken(values) - returns) ** 2).sum(0)), values.min(0)

        critic_value, values = descent.minimise("critic", critic_loss, hyper)
        advantages = returns - (jnp.exp(log_probs) * values).sum(-1)[:, :-1]

        def actor_loss(actor: Array) -> tuple[Array, Array]:
            """-min(rho_clip, pi / mu) (Q_ret - V) log pi(a|s) - c H"""
            own = log_probs_of(actor)
            entropy = average(-(jnp.exp(own) * own).sum(-1)[:, :-1])
            gain = average(jnp.minimum(ratios, hyper["rho_clip"]) * advantages * taken(own))
            return -gain - hyper["ent_coef"] * entropy, entropy

        actor_value, entropy = descent.minimise("actor", actor_loss, hyper)
        descent.follow("critic", hyper["tau"])
        terms = {"critic_loss": critic_value, "actor_loss": actor_value, "entropy": entropy}
        errors = (jnp.abs(taken(values) - returns) * real_steps).sum(1) / real_steps.sum(1)
        return {**terms, "importance_ratio": average(ratios)}, errors


def assemble(
    config: OffPACConfig,
    observations: Layout,
    actions: Layout,
    *,
    seed: int,
    normalize: bool,
    devices: Devices,
) -> OffPolicy:
    options = config.policy_kwargs
    policy = ActorPolicy(
        config.policy,
        Inputs(observations, normalize, options.normalize_images),
        actions,
        options,
        Initialiser(seeds.generator(seed, seeds.Stream.WEIGHTS), orthogonal=False),
        make_head=CategoricalHead,
        size=count_choices(actions, "OffPAC"),
        widths=(64, 64),
        atoms=1,
        norm=False,
    )
    return OffPolicy(config, RetraceActorCritic(config, policy), devices)
