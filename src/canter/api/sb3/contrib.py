"""sb3-contrib's classes: names for options that exist, with its defaults.

Their files are those of PPO, DQN and SAC.
"""

from typing import Any, ClassVar, Self

from canter.algos import dqn, ppo, sac
from canter.api.algorithms import DQN, PPO, SAC, SB3_HEAD, SB3_REPLAY, SB3_TAIL
from canter.api.arguments import Arguments
from canter.api.model import UNSET
from canter.core.errors import SettingError
from canter.core.settings import flag

_PPO = (
    "learning_rate n_steps batch_size n_epochs gamma gae_lambda clip_range clip_range_vf "
    "normalize_advantage ent_coef vf_coef max_grad_norm"
)


class MaskablePPO(PPO):
    """PPO that insists on action masks, unless `learn` is told otherwise."""

    _arguments = Arguments(
        "PPO",
        ppo.PPOConfig,
        f"{_PPO} rollout_buffer_class rollout_buffer_kwargs target_kl {SB3_TAIL}",
        lambda given: {"use_masking": True},
    )

    def learn(  # type: ignore[override]
        self,
        total_timesteps: float,
        callback: Any = None,
        log_interval: int | None = UNSET,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        use_masking: bool | None = None,
        progress_bar: bool = False,
        **more: Any,
    ) -> Self:
        if use_masking is not None and flag("use_masking", use_masking) != self.use_masking:
            self._set_masking(bool(use_masking))
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps
        return super().learn(*usual, progress_bar, **more)

    def predict(  # type: ignore[override]
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
        **more: Any,
    ) -> tuple[Any, Any]:
        usual = observation, state, episode_start, deterministic
        return super().predict(*usual, action_masks=action_masks, **more)


def _recurrent(given: dict[str, Any]) -> dict[str, Any]:
    if given["policy"] != "auto" and "Lstm" not in str(given["policy"]):
        raise SettingError("RecurrentPPO needs a policy such as 'MlpLstmPolicy'. Or use PPO.")
    return {"n_steps": 128, "batch_size": 128, "policy": "MultiInputLstmPolicy"}


class RecurrentPPO(PPO):
    """PPO with an LSTM."""

    _arguments = Arguments(
        "PPO", ppo.PPOConfig, f"{_PPO} use_sde sde_sample_freq target_kl {SB3_TAIL}", _recurrent
    )


def _quantile_dqn(given: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {"n_quantiles": 200}
    batch, own = given.get("batch_size", 32), given.get("policy_kwargs")
    if isinstance(batch, int) and batch > 0 and "optimizer_class" not in (own or {}):
        options["optimizer_kwargs"] = {"eps": 0.01 / batch}  # as in Dabney et al. 2018
    return {
        "learning_rate": 5e-5,
        "max_grad_norm": None,
        "policy_kwargs": options,
        **({} if "exploration_schedule" in given else QRDQN.EXPLORATION),
    }


class QRDQN(DQN):
    """DQN that learns quantiles of the return."""

    EXPLORATION: ClassVar = {"exploration_fraction": 0.005, "exploration_final_eps": 0.01}
    _arguments = Arguments(
        "DQN",
        dqn.DQNConfig,
        f"{SB3_HEAD} {SB3_REPLAY} target_update_interval exploration_fraction "
        f"exploration_initial_eps exploration_final_eps max_grad_norm {SB3_TAIL}",
        _quantile_dqn,
    )


class TQC(SAC):
    """SAC with quantile critics, whose highest quantiles a target leaves out."""

    _arguments = Arguments(
        "SAC",
        sac.SACConfig,
        f"{SB3_HEAD} action_noise {SB3_REPLAY} ent_coef target_update_interval target_entropy "
        f"top_quantiles_to_drop_per_net use_sde sde_sample_freq use_sde_at_warmup {SB3_TAIL}",
        lambda given: {"policy_kwargs": {"n_quantiles": 25}},
    )


CONTRIB: dict[str, Any] = {cls.__name__: cls for cls in (MaskablePPO, RecurrentPPO, QRDQN, TQC)}
