"""What the setting `normalize` may say."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from canter.core.records import CLIP
from canter.core.settings import Settings, flag, optional, real, setting, text


def _keys(name: str, value: Any) -> list[str]:
    return [text(name, key) for key in (value if isinstance(value, list | tuple) else [value])]


@dataclass(frozen=True)
class Normalising(Settings):
    norm_obs: bool = setting(True, flag, "Centre and scale Boxes that are no images.")
    norm_reward: bool = setting(True, flag, "Scale rewards.")
    clip_obs: float = setting(CLIP, real(0, above=True), "The bound on scaled observations.")
    norm_obs_keys: list[str] | None = setting(None, optional(_keys), "Only these of a Dict.")

    @classmethod
    def of(cls, value: Any) -> "Normalising":
        return cls.parse(value, "normalize") if isinstance(value, Mapping) else cls(value, value)


def check_normalize(name: str, value: Any) -> bool | dict[str, Any]:
    """A dict only where no flag says the same."""
    how = Normalising.of(value if isinstance(value, Mapping) else flag(name, value))
    if not how.norm_obs:
        how.refuse(("clip_obs", "norm_obs_keys"), "norm_obs=True")
    own = {key: x for key, x in how.values().items() if x != getattr(Normalising(), key)}
    return (how.norm_obs or how.norm_reward) and (own or True)
