"""What `policy` and `policy_kwargs` may say."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from canter.core.errors import SettingError, SettingTypeError, brief
from canter.core.settings import (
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
from canter.nets.layers import Activation, check_activation
from canter.nets.optimisers import check_optimiser_class

POLICIES = (
    "auto",
    "MlpPolicy",
    "CnnPolicy",
    "MultiInputPolicy",
    "MlpLstmPolicy",
    "CnnLstmPolicy",
    "MultiInputLstmPolicy",
)


def _widths(name: str, value: Any) -> list[int]:
    if not isinstance(value, list | tuple):
        raise SettingTypeError(f"{name} must be a list of layer widths, not {brief(value)}.")
    return [whole(1)(f"Each width in {name}", width) for width in value]


def _net_arch(name: str, value: Any) -> list[int] | dict[str, list[int]]:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], Mapping):
        value = value[0]  # the form of SB3 before 1.8, which it still reads
    if not isinstance(value, Mapping):
        return _widths(name, value)
    refuse_unknown(value, ("pi", "vf"), name)
    return {key: _widths(f"{name}[{key!r}]", value.get(key, [])) for key in ("pi", "vf")}


@dataclass(frozen=True)
class PolicyOptions(Settings):
    net_arch: list[int] | dict[str, list[int]] | None = setting(
        None,
        optional(_net_arch),
        "Hidden widths for both nets, or dict(pi=..., vf=...). By default [64, 64], and none "
        "after a lone image's CNN.",
    )
    activation_fn: str | Activation = setting(
        "tanh", check_activation, "A name, a class of that name, or a JAX function."
    )
    ortho_init: bool = setting(True, flag, "Start from orthogonal weights.")
    log_std_init: float = setting(0.0, real(-30, 30), "First log deviation of Box actions.")
    full_std: bool = setting(True, flag, "gSDE: a deviation for each feature and action.")
    use_expln: bool = setting(False, flag, "gSDE: let the deviation grow only slowly above 1.")
    squash_output: bool = setting(False, flag, "gSDE: bound actions with tanh, not by clipping.")
    features_extractor_class: Any = setting(
        None, optional(check_encoder_class), "Your own Equinox encoder."
    )
    features_extractor_kwargs: dict[str, Any] = setting(
        None, keywords, "Its arguments; or `features_dim` or `cnn_output_dim` for the CNN."
    )
    share_features_extractor: bool = setting(True, flag, "One encoder for actor and critic.")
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
    lstm_hidden_size: int = setting(256, whole(1), "Width of each LSTM layer.")
    n_lstm_layers: int = setting(1, whole(1), "Number of LSTM layers.")
    shared_lstm: bool = setting(False, flag, "The critic reads the actor's LSTM.")
    enable_critic_lstm: bool = setting(True, flag, "The critic has an LSTM of its own.")

    def refuse(self, names: Iterable[str], need: str) -> None:
        """Raise if one of these options is set, since without `need` it would do nothing."""
        for name in names:
            if getattr(self, name) != self.fields()[name].default:
                raise SettingError(f"policy_kwargs[{name!r}] needs {need}. Remove it otherwise.")

    def widths(self, part: str, default: list[int]) -> list[int]:
        if self.net_arch is None:
            return default
        return self.net_arch[part] if isinstance(self.net_arch, dict) else self.net_arch
