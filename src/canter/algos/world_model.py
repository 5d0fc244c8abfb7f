"""World models (Ha and Schmidhuber 2018): a VAE, a mixture-density RNN, and a controller."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from canter.algos import fields
from canter.algos.bundle import Hyper
from canter.algos.controller_search import search
from canter.algos.fitting import Fitting
from canter.core import seeds
from canter.core.errors import SettingError, UsageError
from canter.core.protocols import Advanced, Context, LearnerState, Outcome
from canter.core.records import Advance, Arrays, Done, Progress, Trial
from canter.core.schedules import Schedule
from canter.core.settings import flag, one_of, optional, real, setting, whole
from canter.core.spaces import Layout
from canter.data.footage import Footage
from canter.nets.layers import Initialiser
from canter.nets.lstm import starting_from
from canter.nets.optimisers import Optimiser
from canter.nets.world import WorldPolicy
from canter.ops.averages import mean
from canter.ops.devices import Devices

STAGES = ("collect", "vae", "rnn", "controller")
_BLOCK = 32  # gradient steps in an iteration
_GROUPS = 8  # of episodes, in an iteration of collecting
_PIECE = 256  # frames encoded at once


def _stages(name: str, value: Any) -> list[str]:
    given = value if isinstance(value, list | tuple) else [value]
    chosen = {one_of(*STAGES)("stage", each) for each in given}
    if not chosen:
        raise SettingError(f"{name} needs at least one of {', '.join(STAGES)}.")
    return [stage for stage in STAGES if stage in chosen]


@dataclass(frozen=True)
class WorldModelConfig(fields.Gradual):
    policy: str = fields.policy(("auto", "CnnPolicy", "CnnLstmPolicy"))
    learning_rate: Schedule = fields.learning_rate(1e-3)
    max_grad_norm: float | None = fields.max_grad_norm(10)
    stages: list[str] = setting(STAGES, _stages, "Those that `learn` runs, where unfinished.")
    max_episode_steps: int = fields.max_episode_steps()
    n_episodes: int = setting(200, whole(1), "collect: episodes of random actions.")
    hold_actions: int = setting(1, whole(1), "collect: steps that each is held for.")
    vae_steps: int = setting(5000, whole(0), "vae: gradient steps.")
    batch_size: int = setting(64, whole(1), "vae: frames in a minibatch.")
    latent_size: int = setting(32, whole(1), "vae: the code's size.", fixed=True)
    kl_tolerance: float = setting(0.5, real(0), "vae: nats for each element that cost nothing.")
    rnn_steps: int = setting(3000, whole(0), "rnn: gradient steps.")
    rnn_batch_size: int = setting(32, whole(1), "rnn: sequences in a minibatch.")
    sequence_length: int = setting(64, whole(1), "rnn: the most steps in one.")
    rnn_size: int = setting(128, whole(1), "rnn: the LSTM's width.", fixed=True)
    n_mixtures: int = setting(5, whole(1), "rnn: Gaussians for each element.", fixed=True)
    use_rnn_state: bool = setting(True, flag, "controller: it sees the LSTM's state.", fixed=True)
    population_size: int = setting(32, whole(4), "controller: CMA-ES's candidates.", fixed=True)
    sigma: float = setting(
        0.5, real(0, above=True), "controller: their first deviation.", fixed=True
    )
    episodes_per_candidate: int = setting(16, whole(1), "controller: a score is their mean.")
    n_test_episodes: int = setting(
        64, whole(1), "controller: fresh ones for each generation's best."
    )
    target_return: float | None = setting(None, optional(real()), "controller: stop at this mean.")
    use_masking: bool | None = fields.use_masking()

    def left(self, progress: Progress) -> dict[str, float]:
        """What remains of each stage."""
        done, target = progress.parts, self.target_return
        sizes = {"collect": self.n_episodes, "vae": self.vae_steps, "rnn": self.rnn_steps}
        solved = target is not None and done.get("best_return", -np.inf) >= target
        return {k: size - done.get(k, 0) for k, size in sizes.items()} | {"controller": 1 - solved}


class WorldModelling:
    """Its weights are the controller's, the VAE's and the RNN's."""

    def __init__(
        self,
        config: WorldModelConfig,
        observations: Layout,
        actions: Layout,
        *,
        seed: int,
        normalize: bool,
        devices: Devices,
    ) -> None:
        if normalize:
            raise SettingError("normalize has no effect on WorldModel's images. Remove it.")
        self.config, init = config, Initialiser(seeds.generator(seed, seeds.Stream.WEIGHTS), True)
        self.policy = policy = WorldPolicy(config, observations, actions, init)
        self.packings: list[Any] = [
            ("controller.", policy.packing),
            ("vae.", policy.vae),
            ("rnn.", policy.rnn),
        ]
        self._fits = {
            "vae": Fitting(self.vae_loss, Optimiser("adam", {}, policy.vae), devices),
            "rnn": Fitting(self.rnn_loss, Optimiser("adam", {}, policy.rnn), devices),
        }
        self._encode = jax.jit(
            lambda w, x: jnp.stack(policy.vae.module(w).encode(policy.images(x)), 1)
        )

    def vae_loss(self, weights: Array, batch: Any, _: Any, hyper: Hyper) -> dict[str, Array]:
        """The negative evidence bound, with Bernoulli pixels and a floor under the KL term."""
        vae, (frames, normal) = self.policy.vae.module(weights), batch
        centre, log_std = vae.encode(images := self.policy.images(frames))
        logits = vae.decode(centre + jnp.exp(log_std) * normal)
        wrong = optax.sigmoid_binary_cross_entropy(logits, images).sum((1, 2, 3)).mean()
        kl = (0.5 * (centre**2 + jnp.exp(2 * log_std) - 1) - log_std).sum(1)
        total = wrong + jnp.maximum(kl, hyper["kl_tolerance"] * centre.shape[1]).mean()
        return {"vae_loss": total, "reconstruction_loss": wrong, "kl": kl.mean()}

    def rnn_loss(self, weights: Array, batch: Any, _: Any, hyper: Hyper) -> dict[str, Array]:
        """It reads the codes' means, as in acting, and predicts a sample of each next code."""
        policy, rnn = self.policy, self.policy.rnn.module(weights)
        codes, actions, rewards, ends, valid, normal = jax.tree.map(
            lambda x: x.swapaxes(0, 1), batch
        )
        flat = policy.to_choice(tuple(x.reshape(-1, *x.shape[2:]) for x in actions))
        steps = jnp.concatenate(
            [codes[:-1, :, 0], policy.described(flat).reshape(*valid.shape, -1)], -1
        )
        start = starting_from(policy.initial_state(valid.shape[1]), jnp.zeros_like(valid))
        mixture, reward, end = rnn.predict(rnn.memory(steps, *start)[0])
        following = codes[1:, :, 0] + jnp.exp(codes[1:, :, 1]) * normal
        rows = {
            "prediction_loss": -mixture.log_prob(following) / normal.shape[-1],
            "reward_loss": (reward - rewards) ** 2,
            "end_loss": optax.sigmoid_binary_cross_entropy(end, ends.astype(jnp.float32)),
        }
        terms = {k: mean(x.ravel(), valid.ravel().astype(jnp.float32)) for k, x in rows.items()}
        return {"rnn_loss": sum(terms.values(), jnp.float32(0)), **terms}

    def encode(self, weights: Array, frames: np.ndarray) -> np.ndarray:
        """[frame, mean or log deviation, element]"""
        pieces = np.resize(np.arange(len(frames)), (-(-len(frames) // _PIECE), _PIECE))
        return np.concatenate([self._encode(weights, frames[x]) for x in pieces])[: len(frames)]

    def make_store(self, seed: int, shape: Any) -> Footage:
        return Footage(seed)

    def epsilon(self, progress: Progress) -> float:
        return 0.0

    def initial_weights(self) -> Arrays:
        return tuple(packing.initial for _, packing in self.packings)

    def initial_optimiser(self) -> Arrays:
        return sum((fit.optimiser.initial_state() for fit in self._fits.values()), ())

    def stage(self, progress: Progress) -> str | None:
        left = self.config.left(progress)
        return next((stage for stage in self.config.stages if left[stage] > 0), None)

    def next(self, progress: Progress) -> Advance | Done:
        return Done() if progress.spent or self.stage(progress) is None else Advance()

    def advance(self, state: LearnerState, progress: Progress, context: Context) -> Advanced:
        stage, left = str(self.stage(progress)), self.config.left(progress)
        if unfinished := [name for name in STAGES[: STAGES.index(stage)] if left[name] > 0]:
            raise UsageError(f"The stage {stage!r} needs {unfinished[0]!r}. Add that to stages.")
        if stage == "controller":
            return search(self.config, state, progress, context)
        if len(context.store.episodes) != progress.parts.get("collect", 0):
            raise UsageError(
                f"The stage {stage!r} needs the collected episodes, and this model was saved "
                "without them. Load its run folder, or a file from save(path, replay=True)."
            )
        if stage == "collect":
            return self._collect(state, context, int(left[stage]))
        return self._fit(stage, state, progress, context, int(left[stage]))

    def _collect(self, state: LearnerState, context: Context, left: int) -> Advanced:
        config, store, group = self.config, context.store, context.group
        numbers = range(len(store.episodes), len(store.episodes) + min(left, _GROUPS * group))
        own = [seeds.derive(context.seed, seeds.Stream.ENVIRONMENT, number) for number in numbers]
        trials = [
            Trial(own[at : at + group], config.max_episode_steps, hold=config.hold_actions)
            for at in range(0, len(own), group)
        ]
        found = context.play(context.params, trials)
        store.extend(episode for scores in found for episode in scores.recorded)
        episodes = [episode for scores in found for episode in scores.episodes]
        return Advanced(Outcome(state, None, 0, 0, dict), episodes, {"collect": numbers.stop})

    def _fit(
        self, stage: str, state: LearnerState, progress: Progress, context: Context, left: int
    ) -> Advanced:
        config, store, done = self.config, context.store, int(progress.parts.get(stage, 0))
        # A block is drawn from its number, so that where a run stops makes no difference.
        skip, place = done % _BLOCK, STAGES.index(stage)
        count = min(left, _BLOCK - skip, progress.budget - progress.steps)
        store.generator = seeds.generator(
            context.seed, seeds.Stream.SAMPLING, place, done // _BLOCK
        )
        block: Any
        if stage == "vae":
            block, shape = (store.frames(_BLOCK, config.batch_size),), (_BLOCK, config.batch_size)
        else:
            codes = store.codes(vae := state.weights[1], lambda frames: self.encode(vae, frames))
            block = store.windows(codes, config.sequence_length, _BLOCK, config.rnn_batch_size)
            shape = block[-1].shape
        block = (*block, store.generator.standard_normal((*shape, config.latent_size), np.float32))
        block = jax.tree.map(lambda x: np.roll(x, -skip, 0), block) if skip else block

        size = self._fits["vae"].optimiser.size
        moments = slice(0, size) if stage == "vae" else slice(size, None)
        hyper = config.hyperparameters(progress) | {"kl_tolerance": config.kl_tolerance}
        own = LearnerState((state.weights[place],), state.optimiser[moments])
        outcome = self._fits[stage](own, block, (), count, hyper)
        weights, optimiser = list(state.weights), list(state.optimiser)
        (weights[place],), optimiser[moments] = outcome.state
        # What was built on this network no longer fits it.
        stale = dict.fromkeys(("rnn", "controller")[place - 1 :], 0) | {"best_return": -np.inf}
        after = outcome._replace(state=LearnerState(tuple(weights), tuple(optimiser)))
        return Advanced(after, [], stale | {stage: done + count})
