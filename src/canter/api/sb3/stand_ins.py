"""SB3's classes that a script only names. They are PyTorch's, and cannot be built or extended."""

import enum
from collections.abc import Mapping
from typing import Any, NoReturn

from canter.core.errors import SettingTypeError

OWN_ENCODER = """Canter's networks are Equinox modules, written for one observation:

    class Encoder(equinox.Module):
        layer: equinox.nn.Linear

        def __init__(self, observation_space, *, key):
            self.layer = equinox.nn.Linear(observation_space.shape[0], 64, key=key)

        def __call__(self, observation):
            return jax.nn.relu(self.layer(observation))

    PPO("MlpPolicy", env, policy_kwargs=dict(features_extractor_class=Encoder))"""
_OWN_BUFFER = "Canter has one replay, with options: prioritized, n_steps, mix_in, HerReplayBuffer."
_OWN_NOISE = "Use NormalActionNoise, OrnsteinUhlenbeckActionNoise or param_noise."


class StandIn:
    means: Any = None  # as a setting
    instead = ""

    def __init_subclass__(cls, means: Any = None, instead: str = "") -> None:
        if not instead:
            cls._refuse(cls.__mro__[1].__name__)
        cls.means, cls.instead = means, instead

    def __new__(cls, *arguments: Any, **named: Any) -> Any:
        cls._refuse(cls.__name__)

    @classmethod
    def _refuse(cls, name: str) -> NoReturn:
        raise SettingTypeError(f"SB3's {name} cannot be built or extended here. {cls.instead}")


def _stand_ins(instead: str, **meanings: Any) -> dict[str, type]:
    return {x: type(x, (StandIn,), {}, means=y, instead=instead) for x, y in meanings.items()}


_PLAIN = "MlpPolicy", "CnnPolicy", "MultiInputPolicy"
_RECURRENT = "MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy"
_LONG = "ActorCriticPolicy", "ActorCriticCnnPolicy", "MultiInputActorCriticPolicy"
POLICIES = _stand_ins(
    OWN_ENCODER,
    **{name: name for name in (*_PLAIN, *_RECURRENT)},
    **dict(zip(_LONG, _PLAIN)),
    **dict(zip((f"Maskable{name}" for name in _LONG), _PLAIN)),
    **dict(zip((f"Recurrent{name}" for name in _LONG), _RECURRENT)),
    **dict.fromkeys(("BasePolicy", "DQNPolicy", "SACPolicy", "TD3Policy"), "MlpPolicy"),
)
ENCODERS = _stand_ins(
    OWN_ENCODER,
    BaseFeaturesExtractor=None,
    MlpExtractor=None,
    FlattenExtractor="Mlp",
    NatureCNN="Cnn",
    CombinedExtractor="MultiInput",
)
BUFFERS = _stand_ins(
    _OWN_BUFFER,
    ReplayBuffer=None,
    DictReplayBuffer=None,
    RolloutBuffer=None,
    DictRolloutBuffer=None,
)
RMSpropTFLike = _stand_ins("Pass it as optimizer_class.", RMSpropTFLike=None)["RMSpropTFLike"]
ActionNoise = _stand_ins(_OWN_NOISE, ActionNoise=None)["ActionNoise"]


class GoalSelectionStrategy(enum.Enum):
    FUTURE = 0
    FINAL = 1
    EPISODE = 2


def _is_one(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, StandIn)


def in_plain_terms(given: dict[str, Any]) -> dict[str, Any]:
    """Settings, with what each stand-in means in its place."""
    values, policy = dict(given), given["policy"]
    if isinstance(policy, type) and not _is_one(policy):
        raise SettingTypeError(f"policy must be a name such as 'MlpPolicy'. {OWN_ENCODER}")
    values["policy"] = "".join(policy) if isinstance(policy, str) else policy
    values |= {name: x.means for name, x in given.items() if _is_one(x)}
    options, buffer = given.get("policy_kwargs"), given.get("replay_buffer_kwargs")
    encoder = options.get("features_extractor_class") if isinstance(options, Mapping) else None
    if any(base.__module__.startswith("torch") for base in getattr(encoder, "__mro__", ())):
        raise SettingTypeError(f"features_extractor_class is a PyTorch module. {OWN_ENCODER}")
    if _is_one(encoder):
        stand_in: Any = encoder
        if stand_in.means is None:
            stand_in()
        values["policy"] = f"{stand_in.means}{'Lstm' * ('Lstm' in str(values['policy']))}Policy"
        values["policy_kwargs"] = {**given["policy_kwargs"], "features_extractor_class": None}
    if isinstance(buffer, Mapping) and isinstance(
        x := buffer.get("goal_selection_strategy"), enum.Enum
    ):
        values["replay_buffer_kwargs"] = {**buffer, "goal_selection_strategy": x.name.lower()}
    return values
