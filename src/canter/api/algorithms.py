"""The algorithms' public classes, and `load`, which picks the right one."""

from typing import Any

from canter.algos import a2c, ppo
from canter.api.arguments import Arguments
from canter.api.model import Model
from canter.api.saving import SavedModel
from canter.core.errors import FormatError

ALGORITHMS: dict[str, type[Model]] = {}

_SB3_TAIL = "stats_window_size tensorboard_log policy_kwargs verbose seed device"


def _public(cls: type[Model]) -> Any:
    ALGORITHMS[cls._arguments.algorithm] = cls
    cls.__signature__ = cls._arguments.signature()  # type: ignore[attr-defined]
    cls.__doc__ = f"{cls.__doc__}\n\n{cls._arguments.help()}"
    return cls


@_public
class PPO(Model):
    """Proximal policy optimisation, with optional action masks, LSTM and gSDE."""

    _arguments = Arguments(
        "PPO",
        ppo.PPOConfig,
        "learning_rate n_steps batch_size n_epochs gamma gae_lambda clip_range clip_range_vf "
        "normalize_advantage ent_coef vf_coef max_grad_norm use_sde sde_sample_freq "
        f"rollout_buffer_class rollout_buffer_kwargs target_kl {_SB3_TAIL}",
    )
    _assemble = staticmethod(ppo.assemble)
    _log_interval = 1


@_public
class A2C(Model):
    """Advantage actor-critic, with optional action masks, LSTM and gSDE."""

    _arguments = Arguments(
        "A2C",
        a2c.A2CConfig,
        "learning_rate n_steps gamma gae_lambda ent_coef vf_coef max_grad_norm rms_prop_eps "
        "use_rms_prop use_sde sde_sample_freq rollout_buffer_class rollout_buffer_kwargs "
        f"normalize_advantage {_SB3_TAIL}",
    )
    _assemble = staticmethod(a2c.assemble)
    _log_interval = 100


def load(path: Any, env: Any = None, **overrides: Any) -> Model:
    """Open a saved model or a run folder, whatever its algorithm. See `PPO.load`."""
    saved = SavedModel.read(path)
    if saved.algorithm not in ALGORITHMS:
        raise FormatError(
            f"{saved.path} holds a {saved.algorithm!r} model, which this Canter does not have. "
            "Upgrade Canter."
        )
    return ALGORITHMS[saved.algorithm]._restore(saved, env, overrides)
