"""TD3 (Fujimoto et al. 2018), and DDPG (Lillicrap et al. 2016) as TD3 without its three changes."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from canter.algos import fields, replay_config
from canter.algos.bundle import Hyper
from canter.algos.commitment import Committing, committed
from canter.algos.descent import Descent
from canter.algos.off_policy import SKIPPED, Minibatch, OffPolicy
from canter.core import seeds
from canter.core.records import Progress
from canter.core.schedules import Schedule
from canter.core.settings import real, setting
from canter.core.spaces import Layout
from canter.nets.actors import ActorPolicy, DeterministicHead, count_continuous
from canter.nets.inputs import Inputs
from canter.nets.layers import Initialiser
from canter.nets.options import FEED_FORWARD, CriticOptions, OneCriticOptions
from canter.ops.devices import Devices


@dataclass(frozen=True)
class DDPGConfig(Committing):
    policy: str = fields.policy(FEED_FORWARD)
    learning_rate: Schedule = fields.learning_rate(1e-3)
    action_noise: Any = replay_config.action_noise()
    policy_kwargs: CriticOptions = fields.policy_kwargs(OneCriticOptions)

    def hyperparameters(self, progress: Progress) -> dict[str, float]:
        return {**super().hyperparameters(progress), "tau": self.tau}


@dataclass(frozen=True)
class TD3Config(DDPGConfig):
    policy_delay: int = replay_config.policy_delay(2)
    target_policy_noise: float = setting(0.2, real(0), "Deviation of the noise on target actions.")
    target_noise_clip: float = setting(0.5, real(0), "That noise's bound.")
    policy_kwargs: CriticOptions = fields.policy_kwargs(CriticOptions)

    def hyperparameters(self, progress: Progress) -> dict[str, float]:
        smoothing = {"smoothing": self.target_policy_noise, "bound": self.target_noise_clip}
        return super().hyperparameters(progress) | smoothing

    def gates(self, done: Any) -> dict[str, Any]:
        return {"actor": (done + 1) % self.policy_delay == 0} if self.policy_delay > 1 else {}


class DeterministicPolicyGradient:
    plain = ()

    def __init__(self, config: DDPGConfig, policy: ActorPolicy) -> None:
        self.policy, self.needs_key = policy, config.policy_kwargs.dropout_rate > 0
        actor, critic = policy.packing, policy.critics
        self.packings: dict[str, Any] = {
            "actor": actor,
            "critic": critic,
            "actor_target": actor,
            "critic_target": critic,
        }

    def noise(self, rows: int) -> tuple[tuple[int, ...], ...]:
        return ((rows, self.policy.size),)

    def step(
        self, descent: Descent, batch: Minibatch, hyper: Hyper
    ) -> tuple[dict[str, Array], Array]:
        policy, data, weights = self.policy, batch.data, dict(descent.weights)
        now = policy.inputs(data.observation.leaves, batch.params)
        after = policy.inputs(data.next_observation.leaves, batch.params)
        keys = [None] * 3 if batch.key is None else jax.random.split(batch.key, 3)

        # y = r + discount * min_i Q'_i(s', pi'(s') + clipped noise)
        head, latent = policy.latent(weights["actor_target"], after)
        choice = head.choose(latent)
        if "smoothing" in hyper:
            noise = jnp.clip(hyper["smoothing"] * batch.noise[0], -hyper["bound"], hyper["bound"])
            choice = jnp.clip(choice + noise, -1, 1)
        targets = weights["critic_target"], weights["actor_target"]
        following = policy.judge(*targets, after, choice, key=keys[0])[..., 0].min(0)
        target = data.reward + data.discount * following

        def critic_loss(critic: Array) -> tuple[Array, Array]:
            taken = policy.to_choice(data.action)
            errors = (
                policy.judge(critic, weights["actor"], now, taken, key=keys[1])[..., 0] - target
            )
            return (batch.weights * errors**2).mean(1).sum(), jnp.abs(errors).mean(0)

        def actor_loss(actor: Array) -> tuple[Array, None]:
            head, latent = policy.latent(actor, now)
            critic = descent.weights["critic"]  # as just updated
            return -policy.judge(
                critic, actor, now, head.choose(latent), key=keys[2], count=1
            ).mean(), None

        def delayed() -> tuple:
            value, _ = descent.minimise("actor", actor_loss, hyper)
            descent.follow("actor", hyper["tau"])
            descent.follow("critic", hyper["tau"])
            return (value,)

        critic_value, errors = descent.minimise("critic", critic_loss, hyper)
        (actor_value,) = descent.when(batch.gates.get("actor", True), delayed, (SKIPPED,))
        return {"critic_loss": critic_value, "actor_loss": actor_value}, errors


def assemble(
    config: DDPGConfig,
    observations: Layout,
    actions: Layout,
    *,
    seed: int,
    normalize: bool,
    devices: Devices,
) -> OffPolicy:
    options = config.policy_kwargs
    policy = config.policy_class(
        config.policy,
        Inputs(observations, normalize, options.normalize_images),
        actions,
        options,
        Initialiser(seeds.generator(seed, seeds.Stream.WEIGHTS), orthogonal=False),
        make_head=DeterministicHead,
        size=count_continuous(actions, type(config).__name__.removesuffix("Config")),
        widths=(400, 300),
        atoms=1,
        norm=bool(config.param_noise),
    )
    return OffPolicy(
        config, committed(config, DeterministicPolicyGradient(config, policy), seed), devices
    )
