"""What `policy` and `policy_kwargs` may say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from canter.core.errors import SettingTypeError, brief
from canter.core.settings import (
    Check,
    Settings,
    flag,
    keywords,
    optional,
    real,
    refuse_unknown,
    setting,
    whole,
)
from canter.nets.encoders import check_encoder_class
from canter.nets.layers import ACTIVATIONS, Activation, check_activation
from canter.nets.optimisers import check_optimiser_class

FEED_FORWARD = ("auto", "MlpPolicy", "CnnPolicy", "MultiInputPolicy")
POLICIES = (*FEED_FORWARD, "MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy")
RECURRENT = "a recurrent policy, such as 'MlpLstmPolicy'"


def _widths(name: str, value: Any) -> list[int]:
    if not isinstance(value, list | tuple):
        raise SettingTypeError(f"{name} must be a list of layer widths, not {brief(value)}.")
    return [whole(1)(f"Each width in {name}", width) for width in value]


def _net_arch(*parts: str) -> Check:
    def check(name: str, value: Any) -> list[int] | dict[str, list[int]] | None:
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], Mapping):
            value = value[0]  # the form of SB3 before 1.8, which it still reads
        if not (parts and isinstance(value, Mapping)):
            return None if value is None else _widths(name, value)
        refuse_unknown(value, parts, name)
        return {key: _widths(f"{name}[{key!r}]", value.get(key, [])) for key in parts}

    return check


_NET_ARCH = "Hidden widths: a list, or a dict of one for `pi` and one for the critic."


def _activation(default: str) -> Any:
    return setting(default, check_activation, "A name, a class of that name, or a JAX function.")


def _share(default: bool) -> Any:
    return setting(default, flag, "One encoder for actor and critic.")


def _log_std_init(default: float) -> Any:
    return setting(default, real(-30, 30), "First log deviation of Box actions (SAC: of gSDE).")


def _use_expln() -> Any:
    return setting(False, flag, "gSDE: let the deviation grow only slowly above 1.")


def _layer_norm() -> Any:
    return setting(False, flag, "Layer norm in the hidden layers of the Q-networks.")


def _n_quantiles() -> Any:
    return setting(
        None, optional(whole(1)), "Learn this many quantiles of the return, not its mean."
    )


def _n_critics(default: int) -> Any:
    return setting(default, whole(1), "Number of critics.")


@dataclass(frozen=True)
class PolicyOptions(Settings):
    net_arch: Any = setting(None, _net_arch(), _NET_ARCH)
    activation_fn: str | Activation = _activation("relu")
    features_extractor_class: Any = setting(
        None, optional(check_encoder_class), "Your own Equinox encoder."
    )
    features_extractor_kwargs: dict[str, Any] = setting(
        None, keywords, "Its arguments; or `features_dim` or `cnn_output_dim` for the CNN."
    )
    normalize_images: bool = setting(True, flag, "Divide images by 255.")
    optimizer_class: Any = setting(
        None,
        optional(check_optimiser_class),
        "'adam', 'adamw', 'rmsprop', 'rmsproptflike' or 'sgd', a class of that name, or an optax "
        "optimiser such as optax.lion.",
    )
    optimizer_kwargs: dict[str, Any] = setting(
        None, keywords, "Its arguments: PyTorch's for a name, optax's for an optax optimiser."
    )

    @property
    def activation(self) -> Activation:
        given = self.activation_fn
        return ACTIVATIONS[given] if isinstance(given, str) else given

    def widths(self, part: str, default: list[int]) -> list[int]:
        if self.net_arch is None:
            return default
        return self.net_arch[part] if isinstance(self.net_arch, dict) else self.net_arch


@dataclass(frozen=True)
class RecurrentOptions(PolicyOptions):
    lstm_hidden_size: int = setting(256, whole(1), "Width of each LSTM layer.")
    n_lstm_layers: int = setting(1, whole(1), "Number of LSTM layers.")


@dataclass(frozen=True)
class ActorCriticOptions(RecurrentOptions):
    net_arch: Any = setting(None, _net_arch("pi", "vf"), _NET_ARCH)
    activation_fn: str | Activation = _activation("tanh")
    shared_lstm: bool = setting(False, flag, "The critic reads the actor's LSTM.")
    enable_critic_lstm: bool = setting(True, flag, "The critic has an LSTM of its own.")
    share_features_extractor: bool = _share(True)
    ortho_init: bool = setting(True, flag, "Start from orthogonal weights.")
    log_std_init: float = _log_std_init(0.0)
    full_std: bool = setting(True, flag, "gSDE: a deviation for each feature and action.")
    use_expln: bool = _use_expln()
    squash_output: bool = setting(False, flag, "gSDE: bound actions with tanh, not by clipping.")


@dataclass(frozen=True)
class QOptions(RecurrentOptions):
    layer_norm: bool = _layer_norm()
    n_quantiles: int | None = _n_quantiles()


@dataclass(frozen=True)
class CriticOptions(PolicyOptions):
    net_arch: Any = setting(None, _net_arch("pi", "qf"), _NET_ARCH)
    share_features_extractor: bool = _share(False)
    n_critics: int = _n_critics(2)
    layer_norm: bool = _layer_norm()
    dropout_rate: float = setting(0.0, real(0, 0.99), "Dropout in the critics' hidden layers.")


@dataclass(frozen=True)
class OneCriticOptions(CriticOptions):
    n_critics: int = _n_critics(1)


@dataclass(frozen=True)
class SoftOptions(CriticOptions):
    n_quantiles: int | None = _n_quantiles()
    log_std_init: float = _log_std_init(-3.0)
    use_expln: bool = _use_expln()
    clip_mean: float = setting(2.0, real(0), "gSDE: bound the mean before tanh; 0 for no bound.")


OPTION_NAMES = frozenset({*ActorCriticOptions.fields(), *QOptions.fields(), *SoftOptions.fields()})


@dataclass(frozen=True)
class PartnerOptions(ActorCriticOptions):
    partner_arch: Sequence[int] = setting((32,), _widths, "Hidden widths of a partner's module.")
