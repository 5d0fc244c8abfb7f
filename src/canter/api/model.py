"""What every algorithm's class offers: Stable-Baselines3's interface over Canter's parts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Self

import canter
from canter.api import parameters, stored_settings
from canter.api.arguments import Arguments
from canter.api.evaluator import Evaluator
from canter.api.learn_options import LearnOptions
from canter.api.lineup import Lineup, predict_each, refuse_team_settings, renamed
from canter.api.logger import Logger
from canter.api.opening import open_envs
from canter.api.placement import choose_device
from canter.api.prediction import Predictor, Query
from canter.api.saving import Parked, SavedModel, save_model
from canter.api.sb3.habits import Sb3Habits
from canter.api.sb3.loading import split_overrides, wants_replay
from canter.api.session import Session
from canter.api.settings import RunSettings
from canter.api.step_locals import StepLocals
from canter.core import seeds
from canter.core.errors import (
    FormatError,
    SettingError,
    SettingTypeError,
    SpaceError,
    UsageError,
    warn,
)
from canter.core.records import State
from canter.core.settings import Settings, flag, refuse_unknown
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

UNSET: Any = object()
ALGORITHMS: dict[str, type["Model"]] = {}  # by name; `algorithms.py` fills it


class Model(Sb3Habits):
    """Every setting is also an attribute. Assigning one takes effect, or raises."""

    _arguments: ClassVar[Arguments]
    _assemble: ClassVar[Callable[..., Any]]
    _log_interval: ClassVar[int]
    _step_locals: ClassVar[type[StepLocals]] = StepLocals
    _loop: ClassVar[type[Trainer]] = Trainer
    _worker: ClassVar[type] = Worker
    _lineup: Lineup | None
    _logs_by_episodes: ClassVar[bool] = False  # as SB3's off-policy algorithms do

    def __init__(self, policy: str, env: Any, *args: Any, **settings: Any) -> None:
        self._start(*self._arguments.parse(policy, env, args, settings), env)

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

    @classmethod
    def load(
        cls,
        path: Any,
        env: Any = None,
        device: Any = "auto",
        custom_objects: Any = None,
        **overrides: Any,
    ) -> Self:
        """Open a saved model, one of SB3's, or a run folder. `env` is needed only to learn on.

        Args:
            path: may also be an open file.
            overrides: replace saved settings, as `custom_objects` do, and give back the functions
                and classes that a file never holds, such as `features_extractor_class`. Further,
                `vec_normalize` brings a VecNormalize's statistics into the model, from their path
                or for True from the model's own file; `force_reset=True` drops the saved episodes.
        """
        saved = SavedModel.read(path)
        overrides |= {"device": device, "custom_objects": custom_objects}
        if (saved.algorithm, cls._arguments.algorithm) == ("DDPG", "TD3"):  # as SB3 allows
            return cls._open_saved(saved, env, overrides)  # type: ignore[return-value]
        if saved.algorithm != cls._arguments.algorithm:
            raise SettingError(
                f"{saved.path} holds a {saved.algorithm} model, not {cls._arguments.algorithm}. "
                "Open it with canter.load."
            )
        return cls._restore(saved, env, overrides)

    @staticmethod
    def _open_saved(
        saved: SavedModel, env: Any = None, overrides: Any = (), folder: RunFolder | None = None
    ) -> "Model":
        """With `folder`, the model goes on writing to the run that it comes from."""
        if saved.algorithm not in ALGORITHMS:
            raise FormatError(
                f"{saved.path} holds a {saved.algorithm!r} model, which this Canter does not "
                "have. Upgrade Canter, or if the class is your own, import it before loading."
            )
        return ALGORITHMS[saved.algorithm]._restore(saved, env, dict(overrides), folder)

    @classmethod
    def _restore(
        cls, saved: SavedModel, env: Any, overrides: Any, folder: RunFolder | None = None
    ) -> Self:
        overrides, extras = split_overrides(overrides)
        if folder:
            overrides = {**overrides, "run_dir": folder.path}
        unabsorbed = saved.state
        if extras.vec_normalize:
            saved.absorb(extras.vec_normalize)
        config, run = saved.settings(cls._arguments, env, overrides)
        model = cls.__new__(cls)
        model._held = contextlib.ExitStack()
        if env is None:
            env = cls._without_env(config, saved.observations.space, saved.actions.space)
        envs = None if env is None else cls._open(env, config, run)
        with closed_on_failure(envs), closed_on_failure(model._held):
            model._lineup = saved.lineup(run)
            if envs:
                model._check_agents(envs)
                if model._lineup and envs.traits.roster:  # it may come in its other form
                    model._lineup.roster.in_turns = envs.traits.roster.in_turns
                saved.adapt(envs.observations)
                if extras.vec_normalize and saved.state is not unabsorbed:
                    saved.absorb(extras.vec_normalize)
                envs.check_spaces(saved.observations, saved.actions, exactly=True)
            with saved.bounding_networks():
                spaces = saved.observations, saved.actions
                model._build(config, run, *spaces, envs, saved.network_seed, folder)
            model._env_id = saved.env_id
            if envs:
                model._use(env, envs)
            saved.fill(model)
            if envs and not (folder and model._trainer.store.added):  # a resume has them already
                model._take_dataset(fresh=False)
            extras.finish(model)
        return model

    def save(
        self, path: Any, replay: bool = False, *, exclude: Any = None, include: Any = None
    ) -> None:
        """Write `path`.zip, with all that is needed to predict and to learn on.

        `path` may be an open file. `replay` adds an off-policy model's replay; without it, that
        refills before updates go on. SB3's `include=["replay_buffer"]` does the same, and its
        `exclude` may name whatever is never saved.
        """
        replay = flag("replay", replay) or wants_replay(self, exclude, include)
        save_model(self, path, replay)

    def learn(
        self,
        total_timesteps: float,
        callback: Any = None,
        log_interval: int | None = UNSET,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        eval_env: Any = None,
        eval_freq: int | None = None,
        n_eval_episodes: int = 5,
        eval_log_path: Any = None,
        max_seconds: float | None = None,
        eval_workers: int = 0,
        **unknown: Any,
    ) -> Self:
        """Train for `total_timesteps` more steps, rounded up to whole rollouts.

        Args:
            callback: a `BaseCallback`, a function of `(locals, globals)`, or a list of them.
                Returning False stops the run on that step.
            log_interval: updates between rows of the log (PPO: 1, A2C: 100), or for off-policy
                algorithms episodes (4); None for no log.
            tb_log_name: the run's name under `tensorboard_log`; by default the algorithm's.
            reset_num_timesteps: count from zero, with new episodes and restarted schedules.
                False goes on from where the last call stopped.
            progress_bar: show steps, speed, time left and the recent return.
            eval_env: where to evaluate, in any form that `env` takes. By default a new copy of
                the training environment.
            eval_freq: steps between evaluations; 10,000 if only `eval_env` is given.
            eval_log_path: a folder for `evaluations.npz` and `best_model.zip`. By default, any
                `run_dir`.
            max_seconds: stop on the first step after this much wall-clock time.
            eval_workers: evaluate a snapshot on so many further workers, while training goes on.
        """
        refuse_unknown(unknown, LearnOptions.fields(), "learn")
        interval = self._log_interval if log_interval is UNSET else log_interval
        usual: Any = (
            total_timesteps,
            callback,
            interval,
            tb_log_name,
            reset_num_timesteps,
            progress_bar,
        )
        ours: Any = eval_env, eval_freq, n_eval_episodes, eval_log_path, max_seconds, eval_workers
        self._learn(LearnOptions(*usual, *ours))
        return self

    def _learn(self, options: LearnOptions, resumed: State | None = None) -> None:
        if self._learning:
            raise UsageError("learn was called from its own callback. Let the first call return.")
        with self._having_env():
            self._run_session(options, resumed)

    def _run_session(self, options: LearnOptions, resumed: State | None) -> None:
        envs = self._ready_to_learn(options, bool(resumed))
        config = {
            "canter": canter.__version__,
            "algorithm": self._arguments.algorithm,
            "env": self._env_id,
            "steps": options.total_timesteps,
            "eval_freq": options.eval_freq,
            "n_eval_episodes": options.eval_freq and options.n_eval_episodes,
            "eval_workers": options.eval_workers or None,
            "max_seconds": options.max_seconds,
            "settings": stored_settings.store(self._settings(), tables=False),
        }
        self._session = Session(self, envs, options, resumed)
        try:
            self._session.run(config)
        finally:
            self._session = None

    @property
    def _learning(self) -> bool:
        return self._session is not None

    def _timing(self, phase: str) -> Any:
        return self._session.phases.timing(phase) if self._session else contextlib.nullcontext()

    def _announce(self, path: Path, kind: str, step: int | None = None) -> None:
        """Tell the trackers of a saved model."""
        if self._session:
            self._session.logs.model_saved(path, kind, self.num_timesteps if step is None else step)

    def _ready_to_learn(self, options: LearnOptions, resumed: bool) -> Slots:
        progress, total = self._trainer.progress, options.total_timesteps
        progress.stored = self._trainer.store.added
        if self._envs is None:
            raise UsageError(
                "This model has no environment: it was loaded without one, or closed. To learn "
                "on, pass one: canter.load(path, env=...), or model.set_env(env)."
            )
        values = self._settings()
        for lacking in stored_settings.absent(values):
            lacking()
        stored_settings.announce_tables(values)
        reason = self._algorithm.config.shortfall(total, progress, self._envs.count)
        if reason and not resumed:
            warn(f"total_timesteps={total:,} is less than one update needs {reason}.")
        if self._inexact and (resumed or not options.reset_num_timesteps):
            warn(f"This run will differ from one that never stopped: {self._inexact}.")
        self._inexact = None
        return self._envs

    def _set_masking(self, wanted: bool) -> None:
        self._refuse_while_learning("use_masking")
        self._algorithm.config = dataclasses.replace(self._algorithm.config, use_masking=wanted)
        self._trainer.leave_episodes()
        if self._envs:
            self._envs.use_masking = wanted

    def _note_masks(self, envs: Slots) -> None:
        masked = envs.masked or bool(self._lineup and envs.find_method("masks_in_infos")())
        if self._masked and not masked and envs.use_masking is None:
            warn(f"This model learnt with action masks, and {envs.name} offers none.")
        self._masked = masked and envs.use_masking is not False

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
        agent: Any = None,
        partner: Any = None,
    ) -> tuple[Any, Any]:
        """An action for one raw observation, or a batch for a batch, and the policy's next state.

        A recurrent policy takes the state that it last returned, and `episode_start` to forget
        it. For any other the state is None.

        With several agents, `agent` says whose observation it is. Without that, a dict of
        observations by agent gives dicts of actions and states. `partner` is for `PartnerPPO`.
        """
        if self._lineup and agent is None and self._lineup.is_by_agent(observation):
            given = state, episode_start, action_masks
            return predict_each(self, observation, given, deterministic, partner)
        seat = self._seat(agent, partner)
        query = self._query(seat, observation, state, episode_start, action_masks)
        return seat.act(query, flag("deterministic", deterministic))

    def _predict_joint(
        self,
        observation: Any,
        state: Any,
        episode_start: Any,
        deterministic: bool,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        query = self._predictor.read(observation, state, episode_start, action_masks)
        return self._predictor.act(query, deterministic)

    def _seat(self, agent: Any, partner: Any) -> Predictor:
        if partner is not None or (agent is not None and not self._lineup):
            raise SettingError("agent needs a model of several agents, and partner a PartnerPPO.")
        return self._lineup.seat(agent, self._predictor) if self._lineup else self._predictor

    def set_policy(self, name: str, source: Any) -> None:
        """Copy weights and statistics into one of a multi-agent model's policies.

        `source` is another of its policies' names, a model, a saved model's path, or a pair of
        either of those and a policy's name. It must have the same networks.
        """
        if self._lineup is None:
            raise SettingError("set_policy needs a model of several agents. Use set_parameters.")
        self.set_parameters(self._lineup.copied(self, name, source), exact_match=False)

    def _query(
        self, seat: Predictor, observation: Any, state: Any, episode_start: Any, masks: Any
    ) -> Query:
        if self._masked and masks is None and (seat.finds_masks or not self._lineup):
            warn(
                "This model learnt with action masks, and without them may pick an illegal "
                "action. Pass action_masks=..."
            )
        return seat.read(observation, state, episode_start, masks)

    def get_parameters(self) -> parameters.Parameters:
        """A copy of the weights ("policy"), the optimiser's state, and any running statistics."""
        return parameters.get_parameters(self._trainer, self._algorithm.packings)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto"
    ) -> None:
        """Take what `get_parameters` gave, or a saved model's. The optimiser may be left out."""
        if runtime.check_device("device", device) not in (
            "auto",
            self.device,
            self._trainer.device.platform,
        ):
            raise SettingError(
                f"The model is on {self._trainer.device}. To move it, load it with device=..."
            )
        given = load_path_or_dict
        if not isinstance(given, Mapping):
            (saved := SavedModel.read(given)).adapt(self._observations)
            given = saved.parameters
        parameters.set_parameters(self._trainer, self._algorithm.packings, given, exact_match)

    def export_onnx(self, path: Any, *, agent: Any = None, partner: Any = None) -> None:
        """Write the deterministic policy, from raw observations to actions, as an ONNX file."""
        from canter.api.export import export_onnx

        export_onnx(self, path, agent, partner)

    def close(self) -> None:
        """End the workers, and close the environments that the model made.

        It can still predict and be saved."""
        if self._learning:
            raise UsageError("close was called during learn. Return False from a callback first.")
        if self._envs:
            try:
                with self._held, contextlib.closing(self._envs):
                    self._trainer.detach()
            finally:
                self._outer_statistics()
                self._envs = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def num_timesteps(self) -> int:
        return self._trainer.progress.steps

    @property
    def observation_space(self) -> Any:
        """With several agents, a dict by agent."""
        roster = self._lineup and self._lineup.roster
        return {k: x[0] for k, x in roster.spaces.items()} if roster else self._observations.space

    @property
    def action_space(self) -> Any:
        roster = self._lineup and self._lineup.roster
        return {k: x[1] for k, x in roster.spaces.items()} if roster else self._actions.space

    @property
    def device(self) -> str:
        """Where it learns: the setting, or what "auto" chose."""
        return runtime.device_name(self._trainer.device)

    @property
    def logger(self) -> Logger:
        return self._logger

    def _pictures(self) -> dict[str, Any]:
        """Rows of frames, for the report."""
        return {}

    def _gauges(self) -> dict[str, float]:
        """For each row of the log, whether or not there was an update."""
        envs = self._envs
        return {"rollout/worker_restarts": envs.pool.restarts} if isinstance(envs, Workers) else {}

    def _settings(self) -> dict[str, Any]:
        return stored_settings.plain(self._algorithm.config) | stored_settings.plain(self._run)

    def __getattr__(self, name: str) -> Any:
        if name not in self._arguments.fields:
            network = name in ("actor", "critic", "critic_target", "q_net", "q_net_target")
            hint = (
                ". Its networks answer through predict, predict_q_values and get_parameters"
                * network
            )
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")
        holder = self._run if name in self._arguments.run_names else self._algorithm.config
        value = getattr(holder, name)
        if isinstance(value, Settings):
            value = stored_settings.plain(holder)[name]
        # Read-only, since a change would be ignored; and a copy, for what lies deeper.
        return MappingProxyType(_copied(value)) if isinstance(value, dict) else _copied(value)

    def __setattr__(self, name: str, value: Any) -> None:
        settable = getattr(getattr(type(self), name, None), "fset", None)
        if name.startswith("_") or settable or not self._arguments.is_assignable(name):
            super().__setattr__(name, value)
        elif name in self._arguments.run_names:
            if name == "tensorboard_log":
                self._refuse_while_learning(name)
            self._run = dataclasses.replace(self._run, **{name: value})
        else:
            config = dataclasses.replace(self._algorithm.config, **{name: value})
            config.check_slots(self.n_envs)
            self._algorithm.config = config

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._arguments.fields]

    def __reduce__(self) -> Any:
        raise SettingTypeError("A model cannot be pickled or copied. Use save and canter.load.")

    def __repr__(self) -> str:
        where = self._env_id or (self._envs.name if self._envs else "no environment")
        return f"<{type(self).__name__} on {where}, {self.num_timesteps:,} steps>"


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value
