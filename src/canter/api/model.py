"""What every algorithm's class offers: Stable-Baselines3's interface over Canter's parts."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import canter
from canter.api import parameters, stored_settings
from canter.api.assembly import Assembly
from canter.api.learn_options import LearnOptions
from canter.api.lineup import predict_each
from canter.api.logger import Logger
from canter.api.prediction import Predictor, Query
from canter.api.saving import SavedModel, save_model
from canter.api.sb3.loading import split_overrides, wants_replay
from canter.api.session import Session
from canter.api.step_locals import StepLocals
from canter.core.errors import FormatError, SettingError, SettingTypeError, UsageError, warn
from canter.core.records import State
from canter.core.settings import flag, refuse_unknown
from canter.envs.slots import Slots, closed_on_failure
from canter.run import runtime
from canter.run.folder import RunFolder
from canter.run.workers import Workers

UNSET: Any = object()
ALGORITHMS: dict[str, type["Model"]] = {}  # by name; `algorithms.py` fills it


class Model(Assembly):
    """Every setting is also an attribute. Assigning one takes effect, or raises."""

    _log_interval: ClassVar[int]
    _step_locals: ClassVar[type[StepLocals]] = StepLocals
    _logs_by_episodes: ClassVar[bool] = False  # as SB3's off-policy algorithms do

    def __init__(self, policy: str, env: Any, *args: Any, **settings: Any) -> None:
        self._start(*self._arguments.parse(policy, env, args, settings), env)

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

    def __reduce__(self) -> Any:
        raise SettingTypeError("A model cannot be pickled or copied. Use save and canter.load.")

    def __repr__(self) -> str:
        where = self._env_id or (self._envs.name if self._envs else "no environment")
        return f"<{type(self).__name__} on {where}, {self.num_timesteps:,} steps>"
