"""The algorithms' public classes, and `load`, which picks the right one."""

from typing import Any

from canter.algos import (
    a2c,
    apex,
    appo,
    awac,
    bc,
    dqn,
    es,
    impala,
    offpac,
    partner_ppo,
    ppo,
    sac,
    td3,
    world_model,
)
from canter.api.arguments import Arguments
from canter.api.evolved import DreamingModel, StrategyModel
from canter.api.families import OffPolicyModel, OnPolicyModel, StochasticModel, VTraceModel
from canter.api.model import ALGORITHMS, Model
from canter.api.offline import AdvantageModel, CloningModel
from canter.api.partner_model import PartnerModel
from canter.api.saving import SavedModel
from canter.run.fusing import FusingTrainer

SB3_HEAD = (
    "learning_rate buffer_size learning_starts batch_size tau gamma train_freq gradient_steps"
)
SB3_REPLAY = "replay_buffer_class replay_buffer_kwargs optimize_memory_usage n_steps"
SB3_TAIL = "stats_window_size tensorboard_log policy_kwargs verbose seed device"


def register(cls: type[Model]) -> Any:
    """Let `load` and the command line know it."""
    ALGORITHMS[cls._arguments.algorithm] = cls
    cls.__signature__ = cls._arguments.signature()  # type: ignore[attr-defined]
    cls.__doc__ = f"{cls.__doc__}\n\n{cls._arguments.help()}"
    return cls


@register
class PPO(OnPolicyModel):
    """Proximal policy optimisation, with optional action masks, LSTM and gSDE."""

    _arguments = Arguments(
        "PPO",
        ppo.PPOConfig,
        "learning_rate n_steps batch_size n_epochs gamma gae_lambda clip_range clip_range_vf "
        "normalize_advantage ent_coef vf_coef max_grad_norm use_sde sde_sample_freq "
        f"rollout_buffer_class rollout_buffer_kwargs target_kl {SB3_TAIL}",
    )
    _assemble = staticmethod(ppo.assemble)
    _log_interval, _loop = 1, FusingTrainer


@register
class A2C(OnPolicyModel):
    """Advantage actor-critic, with optional action masks, LSTM and gSDE."""

    _arguments = Arguments(
        "A2C",
        a2c.A2CConfig,
        "learning_rate n_steps gamma gae_lambda ent_coef vf_coef max_grad_norm rms_prop_eps "
        "use_rms_prop use_sde sde_sample_freq rollout_buffer_class rollout_buffer_kwargs "
        f"normalize_advantage {SB3_TAIL}",
    )
    _assemble = staticmethod(a2c.assemble)
    _log_interval, _loop = 100, FusingTrainer


@register
class DQN(OffPolicyModel):
    """Deep Q-learning, with optional double, dueling, n-step, prioritised and quantile learning,
    action masks and an LSTM."""

    _arguments = Arguments(
        "DQN",
        dqn.DQNConfig,
        f"{SB3_HEAD} {SB3_REPLAY} target_update_interval exploration_fraction "
        f"exploration_initial_eps exploration_final_eps max_grad_norm {SB3_TAIL}",
    )
    _assemble = staticmethod(dqn.assemble)

    @property
    def exploration_rate(self) -> float:
        """The present share of random actions, which `predict` uses unless deterministic."""
        return self._algorithm.epsilon(self._trainer.progress)

    def _gauges(self) -> dict[str, float]:
        return super()._gauges() | {"rollout/exploration_rate": self.exploration_rate}


@register
class SAC(OffPolicyModel, StochasticModel):
    """Soft actor-critic for Box or Discrete actions, with options that give DroQ and TQC."""

    _arguments = Arguments(
        "SAC",
        sac.SACConfig,
        f"{SB3_HEAD} action_noise {SB3_REPLAY} ent_coef target_update_interval target_entropy "
        f"use_sde sde_sample_freq use_sde_at_warmup {SB3_TAIL}",
    )
    _assemble = staticmethod(sac.assemble)


@register
class TD3(OffPolicyModel):
    """Twin delayed deep deterministic policy gradient."""

    _arguments = Arguments(
        "TD3",
        td3.TD3Config,
        f"{SB3_HEAD} action_noise {SB3_REPLAY} policy_delay target_policy_noise "
        f"target_noise_clip {SB3_TAIL}",
    )
    _assemble = staticmethod(td3.assemble)


@register
class DDPG(OffPolicyModel):
    """Deep deterministic policy gradient."""

    _arguments = Arguments(
        "DDPG",
        td3.DDPGConfig,
        f"{SB3_HEAD} action_noise {SB3_REPLAY} {SB3_TAIL.removeprefix('stats_window_size')}",
    )
    _assemble = staticmethod(td3.assemble)


@register
class IMPALA(VTraceModel):
    """An actor-critic whose workers keep collecting, with V-trace to correct for their lag."""

    _arguments = Arguments("IMPALA", impala.IMPALAConfig, "")
    _assemble = staticmethod(impala.assemble)


@register
class APPO(VTraceModel):
    """IMPALA with PPO's clipped objective, a target network and an optional KL penalty."""

    _arguments = Arguments("APPO", appo.APPOConfig, "")
    _assemble = staticmethod(appo.assemble)


@register
class ApeX(OffPolicyModel):
    """Double, dueling, n-step, prioritised DQN, whose actors each explore at their own rate."""

    _arguments = Arguments("ApeX", apex.ApeXConfig, "")
    _assemble = staticmethod(dqn.assemble)


@register
class R2D2(OffPolicyModel):
    """Ape-X with an LSTM: sequences, stored state, burn-in and value rescaling."""

    _arguments = Arguments("R2D2", apex.R2D2Config, "")
    _assemble = staticmethod(dqn.assemble)


@register
class PartnerPPO(PartnerModel):
    """PPO with a task module that all partners share, and a small module for each."""

    _arguments = Arguments("PartnerPPO", partner_ppo.PartnerPPOConfig, "")
    _assemble = staticmethod(partner_ppo.assemble)
    _log_interval = 1


@register
class BC(CloningModel):
    """Behaviour cloning. In place of `env` it takes `observation_space` and `action_space`, or a
    Minari data set's own."""

    _arguments = Arguments("BC", bc.BCConfig, "")
    _assemble = staticmethod(bc.Cloning)


@register
class AWAC(AdvantageModel):
    """Advantage-weighted actor-critic: offline on demonstrations, and then online. With no `env`,
    as for `BC`, it stays offline."""

    _arguments = Arguments("AWAC", awac.AWACConfig, "")
    _assemble = staticmethod(awac.assemble)


@register
class OffPAC(OffPolicyModel, StochasticModel):
    """An off-policy actor-critic on whole episodes, with a Retrace critic."""

    _arguments = Arguments("OffPAC", offpac.OffPACConfig, "")
    _assemble = staticmethod(offpac.assemble)


@register
class ES(StrategyModel):
    """Evolution strategies, with mirrored perturbations and centred ranks."""

    _arguments = Arguments("ES", es.ESConfig, "")
    _assemble = staticmethod(es.Evolution)


@register
class WorldModel(DreamingModel):
    """A VAE and a mixture-density RNN of the environment, and a controller evolved on them."""

    _arguments = Arguments("WorldModel", world_model.WorldModelConfig, "")
    _assemble = staticmethod(world_model.WorldModelling)


def load(path: Any, env: Any = None, **overrides: Any) -> Model:
    """Open a saved model, SB3's too, or a run folder, whatever its algorithm. See `PPO.load`."""
    return Model._open_saved(SavedModel.read(path), env, overrides)
