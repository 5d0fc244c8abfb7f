"""Under a VecNormalize a replay keeps raw steps, and each batch gets the newest statistics."""

from typing import Any

from canter.api.sb3 import statistics
from canter.core.records import Chunk, Observation, Replayed, Update
from canter.envs.interface import layers
from canter.envs.vector import Sb3Vector

_TRANSPARENT = ("VecMonitor", "VecVideoRecorder", "VecCheckNan")


def outer_normaliser(envs: Sb3Vector) -> Any:
    """The VecNormalize whose output the model sees unchanged, if there is one."""
    outer = next(x for x in layers(envs.env) if type(x).__name__ not in _TRANSPARENT)
    return outer if statistics.find(outer) is outer else None


class RawReplay:
    def __init__(self, raw: Any, envs: Sb3Vector) -> None:
        self.raw, self._envs, self._normaliser = raw, envs, envs.normaliser
        envs.keeps_raw = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.raw, name)

    def __len__(self) -> int:
        return len(self.raw)

    def add(self, chunk: Chunk) -> None:
        raw = self._envs.raw.part(0, len(chunk.reward))
        seen = Observation(raw.observation.leaves, chunk.observation.mask)
        final = raw.final[: len(seen.leaves)] + chunk.final[len(seen.leaves) :]
        self.raw.add(chunk._replace(observation=seen, reward=raw.reward, final=final))

    def _seen(self, raw: Observation) -> Observation:
        layout = self._envs.observations
        seen = self._normaliser.normalize_obs(layout.join(raw.leaves))
        return raw._replace(leaves=tuple(layout.split(seen)))

    def sample(self, request: Update) -> Replayed:
        batch = self.raw.sample(request._replace(ahead=None))
        own = {k: self._seen(x) for k, x in batch.data._asdict().items() if "observation" in k}
        reward = self._normaliser.normalize_reward(batch.data.reward)
        return batch._replace(data=batch.data._replace(reward=reward, **own))
