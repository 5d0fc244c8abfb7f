"""How a model's parts are built from its settings, and bound to environments."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

from canter.api.attributes import Attributes
from canter.api.evaluator import Evaluator
from canter.api.lineup import Lineup, refuse_team_settings, renamed
from canter.api.logger import Logger
from canter.api.opening import open_envs
from canter.api.placement import choose_device
from canter.api.prediction import Predictor
from canter.api.saving import Parked
from canter.api.session import Session
from canter.api.settings import RunSettings
from canter.core import seeds
from canter.core.errors import SpaceError
from canter.core.spaces import Layout
from canter.data.normaliser import Normaliser
from canter.data.ring import Shape
from canter.envs.compiled import Compiled
from canter.envs.make import describing_id, is_instance, kept_kwargs
from canter.envs.slots import Slots, closed_on_failure
from canter.ops.devices import Devices
from canter.report.episodes import RecentEpisodes
from canter.run import runtime
from canter.run.asynchronous import AsynchronousTrainer
from canter.run.folder import RunFolder
from canter.run.scripts import at_random, random_script
from canter.run.trainer import Trainer
from canter.run.worker import Worker
from canter.run.workers import Workers


class Assembly(Attributes):
    _assemble: ClassVar[Callable[..., Any]]
    _loop: ClassVar[type[Trainer]] = Trainer
    _worker: ClassVar[type] = Worker
    _lineup: Lineup | None

    def _start(
        self, config: Any, run: RunSettings, env: Any, network_seed: int | None = None
    ) -> None:
        envs = self._open(env, config, run)
        self._held = contextlib.ExitStack()  # further workers, which end with the environments'
        with closed_on_failure(envs), closed_on_failure(self._held):
            self._lineup = lineup = Lineup(envs.traits.roster, run) if envs.traits.roster else None
            self._build(config, run, envs.observations, envs.actions, envs, network_seed)
            self._use(env, envs)
            self._take_dataset(fresh=True)
            for name, source in lineup.sources.items() if lineup else ():
                self.set_parameters(renamed(source, name), exact_match=False)

    @classmethod
    def _bare(cls, config: Any, run: RunSettings, observations: Layout, actions: Layout) -> Self:
        """For one agent, with no environment."""
        model = cls.__new__(cls)
        model._held, model._lineup = contextlib.ExitStack(), None
        model._build(config, run, observations, actions, None)
        return model

    @classmethod
    def _open(cls, env: Any, config: Any, run: RunSettings) -> Slots:
        return open_envs(env, config, run, cls._worker, cls._compiles(run))

    @classmethod
    def _compiles(cls, run: RunSettings) -> bool:
        """Whether a JAX environment is compiled, or else stepped as an ordinary one."""
        return True

    @classmethod
    def _without_env(cls, config: Any, observation_space: Any, action_space: Any) -> Any:
        """What a loaded model can learn on all the same."""

    def _build(
        self,
        config: Any,
        run: RunSettings,
        observations: Layout,
        actions: Layout,
        envs: Slots | None,
        network_seed: int | None = None,
        folder: RunFolder | None = None,
    ) -> None:
        runtime.configure()
        count = run.n_devices or (None if config.asynchronous else 1)
        copies = envs.count if isinstance(envs, Compiled) else 0
        where = (
            run.device if run.n_devices else choose_device(run.device, config, observations, copies)
        )
        devices = Devices(runtime.find_devices(where, count))
        if run.verbose:
            print(f"Using {runtime.device_name(devices.first)} device")
        seed = seeds.fresh_seed() if run.seed is None else run.seed
        self._network_seed = seed if network_seed is None else network_seed
        self._run = dataclasses.replace(run, seed=seed)
        self._folder = folder or (RunFolder(run.run_dir) if run.run_dir else None)
        if self._folder and not folder:
            self._folder.check_free()
        self._observations, self._actions = observations, actions
        algorithm: Any
        if lineup := self._lineup:
            self._run = dataclasses.replace(self._run, **lineup.settings())
            algorithm = lineup.assemble(type(self), config, self._network_seed, devices)
            normaliser = algorithm.normaliser
        else:
            refuse_team_settings(config, run)
            how = {"seed": self._network_seed, "normalize": run.normalize, "devices": devices}
            algorithm = type(self)._assemble(config, observations, actions, **how)
            normaliser = (
                Normaliser(algorithm.policy.inputs.shapes, run.normalize) if run.normalize else None
            )
        self._algorithm, script = algorithm, at_random(actions)
        if lineup:
            script = at_random(actions, lineup.roster, lineup.bystanders)
        store: Any = self._make_store(self._shape(envs), envs) if envs else Parked()
        loop = AsynchronousTrainer if config.asynchronous else self._loop
        self._trainer = loop(algorithm, store, normaliser, script, seed, devices)
        self._predictor = Predictor(self._trainer, observations, actions)
        self._episodes = RecentEpisodes(run.stats_window_size, run.info_keys)
        self._logger = Logger()
        self._envs: Slots | None = None
        self._source: Any = None  # `env` as the user gave it
        self._env_id: str | None = None
        self._masked = False
        self._inexact: str | None = None  # why going on from the loaded file cannot be exact
        self._session: Session | None = None
        # What a later `learn` goes on with:
        self._evaluator: Evaluator | None = None
        self._tracker_id: str | None = None
        self._tensorboards: dict[Path, Path] = {}

    def _shape(self, envs: Slots) -> Shape:
        return Shape(self._observations, self._actions, envs.count, envs.traits.stacking)

    def _take_dataset(self, *, fresh: bool) -> None:
        """Put any demonstrations in the replay. A `fresh` model's statistics start from them."""

    def _make_store(self, shape: Shape, envs: Slots) -> Any:
        return self._algorithm.make_store(self.seed, shape)

    @property
    def _has_replay(self) -> bool:
        return False

    @property
    def _joint(self) -> bool:
        """Whether its environments' observations are more than what `predict` takes."""
        return self._lineup is not None

    def _check_agents(self, envs: Slots) -> None:
        if self._lineup:
            self._lineup.roster.check_same(envs.traits.roster, envs.name)
        elif envs.traits.roster:
            raise SpaceError(f"{envs.name} has several agents, and the model was made for one.")

    def _use(self, source: Any, envs: Slots) -> None:
        self._source, self._envs = None if source is envs else source, envs
        self._env_id = self._env_id if source is envs else describing_id(source)
        self._constants, self._vec_env = envs.traits.constants, None
        self._run = dataclasses.replace(self._run, n_envs=envs.count)
        if self._lineup and isinstance(envs, Workers):
            envs.make_script = functools.partial(random_script, kept=self._lineup.bystanders)

    def _rebind(self, env: Any) -> None:
        """Learn on in other environments. If they do not fit, the present ones stay."""
        run, trainer = self._run, self._trainer
        changes: Any = {"env_kwargs": kept_kwargs(run.env_kwargs, self._env_id, env)}
        changes |= {"n_envs": None} if is_instance(env) else {}
        if hasattr(env, "step_wait") and env.observation_space == self.observation_space:
            changes |= {"wrappers": None, "frame_stack": None}  # it has what they would give
        run = dataclasses.replace(run, **changes)
        envs, held = self._open(env, self._algorithm.config, run), self._held
        with closed_on_failure(envs):
            self._check_agents(envs)
            envs.check_spaces(self._observations, self._actions, exactly=True)
            self._check_normalised(getattr(envs, "env", None), "trained")
            old: Any = trainer.store
            self._held = contextlib.ExitStack()
            try:
                store = self._make_store(self._shape(envs), envs)
                contents = old.contents() if self._has_replay else None
                if contents and (isinstance(old, Parked) or getattr(old, "added", 1)):
                    store.set_contents(contents)
                store.set_state(old.get_state())  # last, since it voids what was drawn ahead
            except BaseException:
                self._held.close()
                self._held = held
                raise
        before, trainer.store, self._run = self._envs, store, run
        trainer.leave_episodes()
        self._inexact, self._vec_statistics = None, None
        self._use(env, envs)
        with held:
            if before and before.identities().isdisjoint(envs.identities()):
                before.close()
