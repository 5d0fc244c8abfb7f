"""One call of `learn`: logs, callbacks, evaluation and checkpoints, listening to the loop."""

import contextlib
import math
import sys
import time
from typing import TYPE_CHECKING, Any

from canter.api.background_evaluator import BackgroundEvaluator
from canter.api.callbacks import callback_state, goes_on, restore_callback
from canter.api.checkpoints import Checkpoints
from canter.api.evaluator import Evaluator
from canter.api.learn_options import LearnOptions
from canter.api.logs import Logs
from canter.api.step_locals import step_locals
from canter.core.errors import WorkerError, warn
from canter.core.records import Episode, State
from canter.envs.slots import Slots
from canter.report.phases import Phases
from canter.run.collector import Watch
from canter.run.driven import DrivenTrainer
from canter.run.signals import Interruption
from canter.run.trainer import Event

if TYPE_CHECKING:
    from canter.api.model import Model

CHECKPOINT_SECONDS = 300  # between checkpoints, where no checkpoint_freq is given
_COUNTERS = ("first_step", "logged_step", "logged_updates", "iterations", "episodes", "next_log")


class Session:
    def __init__(
        self, model: "Model", envs: Slots, options: LearnOptions, saved: State | None = None
    ) -> None:
        """`saved` is this object's state in the checkpoint that the run resumes from."""
        self._model, self._envs, self.options, self._saved = model, envs, options, saved
        self._trainer, self._callback = model._trainer, options.callback
        self._progress, self._watch = self._trainer.progress, Watch()
        self._watch.reads_infos = self._callback is not None
        self.phases = Phases(self._watch.seconds, self._trainer.phases)
        self._signal = Interruption(self._wake, terminate=model._folder is not None)
        name = options.tb_log_name or type(model).__name__
        fresh = options.reset_num_timesteps
        self.logs = Logs(model, name, fresh=fresh, saved=saved["logs"] if saved else None)
        self._checkpoints = model._folder and Checkpoints(model, model._folder, self)
        self._evaluator: Evaluator | None = (
            BackgroundEvaluator.for_learn(model, options, workers=options.eval_workers)
            if options.eval_workers
            else Evaluator.for_learn(model, options)
        )
        if self._evaluator and self._checkpoints:
            self._evaluator.on_score = self._checkpoints.offer_best
        shown = "callback", "log_interval", "reset_num_timesteps", "progress_bar"
        constants = {key: getattr(options, key) for key in shown} | {"tb_log_name": name}
        self._locals = step_locals(model, envs, self=model, **constants)
        self.cleanup, self.shows_bar = contextlib.ExitStack(), options.progress_bar

    def run(self, config: dict[str, Any]) -> None:
        with self.cleanup as stack:
            if self._evaluator:
                stack.callback(self._evaluator.close)
            stack.enter_context(self._signal)
            if self._checkpoints:
                stack.enter_context(self._checkpoints.holding(resuming=bool(self._saved)))
            self._begin()
            self.logs.open(stack, config)
            try:
                self._start(config)
                with self._progress_bar():
                    finished = self._listen()
                self._end(finished)
            except (Exception, KeyboardInterrupt) as error:
                self._count_episodes()
                if not self._checkpoints:
                    raise
                signal = self._signal
                # A signal may also have reached the environments' own processes, and ended them.
                signalled = bool(signal.caught) and not signal.insisted
                if signalled or isinstance(error, WorkerError):
                    self._trainer.leave_episodes()
                    self._checkpoints.stopped(announce=signalled)
                if signalled:
                    return
                self._checkpoints.after_failure(error, save=not signal.insisted)
                raise

    def _begin(self) -> None:
        model, options, trainer, progress = self._model, self.options, self._trainer, self._progress
        if options.reset_num_timesteps and not self._saved:
            trainer.leave_episodes()
            model._episodes.clear()
            progress.restart()
        if not self._saved:
            progress.budget = progress.steps + options.total_timesteps
        model._algorithm.config.hyperparameters(progress)  # a bad schedule fails early
        self._locals["total_timesteps"] = progress.budget
        self._envs.refresh()
        trainer.attach(self._envs, replay=model._run.replay_episodes)
        model._note_masks(self._envs)
        self._envs.finished.clear()  # any that a failed run left
        self._first_step = self._logged_step = self._passed = progress.steps
        self._logged_updates, self._next_log = progress.updates, options.log_interval or 0
        self._iterations = self._episodes = 0  # in this call
        if self._saved:
            for name in _COUNTERS:
                setattr(self, f"_{name}", int(self._saved[name]))
            self._passed = self._saved["passed"]
            self.phases.set_state(self._saved["phases"])
            model.logger._set_state(self._saved)
            if self._evaluator and self._saved["evaluator"]:
                self._evaluator.set_state(self._saved["evaluator"])
        self._saved_at = self.phases.elapsed
        self._deadline = self.phases.elapsed + (options.max_seconds or math.inf)
        every = None if self._saved else options.eval_freq
        if every and _next_multiple(progress.steps, every) > progress.budget:
            warn(f"eval_freq={every:,} is past the budget, so the run may never be evaluated.")

    def _progress_bar(self) -> Any:
        if not self.shows_bar:
            return contextlib.nullcontext()
        from canter.report.progress_bar import progress_bar

        return progress_bar(self._progress, self._model._episodes)

    def _start(self, config: dict[str, Any]) -> None:
        if callback := self._callback:
            callback.init_callback(self._model)
            callback.on_training_start(self._locals, {})
            if self._saved and self._saved["callback"]:
                restore_callback(callback, self._saved["callback"])
        if self._checkpoints:
            self._checkpoints.begin(config, resuming=bool(self._saved))

    def _is_stopped(self) -> bool:
        return self._signal.caught is not None

    def _wake(self) -> None:
        self._watch.wake_at = 0

    def _set_alarm(self) -> None:
        """Have the loop yield at the next step where there is something to do."""
        periods = self.options.eval_freq, self._model._run.checkpoint_freq
        due = [_next_multiple(self._passed, every) for every in periods if every]
        self._watch.wake_at = min(due, default=math.inf)
        if self._callback or self.options.max_seconds or self._signal.caught:
            self._wake()

    def _listen(self) -> bool:
        """Returns whether the budget was finished."""
        callback, trainer, signal = self._callback, self._trainer, self._signal
        timed, seconds = self.options.max_seconds, self._watch.seconds
        self._set_alarm()
        self._allow_span()
        for event in self.cleanup.enter_context(contextlib.closing(trainer.run(self._watch))):
            if event is Event.UPDATED:
                goes = self._replay_steps()
                self._updated()
                if not goes:
                    return self._progress.spent
            elif event is Event.STEPPED:
                collector: Any = trainer.collector
                finished, answer = self._count_episodes(), True
                if callback:
                    self._locals.move_to(collector.chunk, collector.filled - 1, finished)
                    started = time.perf_counter() - seconds["evaluating"] - seconds["saving"]
                    answer = callback.on_step()
                    ended = time.perf_counter() - seconds["evaluating"] - seconds["saving"]
                    seconds["callbacks"] += ended - started
                if not collector.complete:  # or else after the update, which follows at once
                    self._periodic(updated=False)
                if not goes_on(answer):
                    return False
            elif event is Event.COLLECTING:
                if callback:
                    callback.on_rollout_start()
                continue  # a run that stopped here would announce the rollout again
            elif event is Event.COLLECTED and callback:
                callback.on_rollout_end()
            if signal.caught or (timed and self.phases.elapsed >= self._deadline):
                return self._progress.spent
        return True

    def _replay_steps(self) -> bool:
        """Call back for the steps of an offline block or a generation, now that they are taken."""
        count, self._trainer.unwatched = self._trainer.unwatched, 0
        self._by_iterations = count > 0 or not self._model._logs_by_episodes
        if not (count and self._callback):
            return True
        self._count_episodes()
        self._locals.move_to(None, 0, [])
        with self.phases.timing("callbacks"):
            return all(goes_on(self._callback.on_step()) for _ in range(count))

    def _count_episodes(self) -> list[Episode]:
        if finished := self._envs.finished:
            self._envs.finished = []
            self._model._episodes.extend(finished)
            self._episodes += len(finished)
            return finished
        return []

    def _updated(self) -> None:
        progress, model, interval = self._progress, self._model, self.options.log_interval
        self._count_episodes()
        self._iterations += self._watch.spanned
        if self._envs.traits.has_curriculum:
            with self.phases.timing("environment"):
                self._envs.tell(1 - progress.remaining, model._episodes.mean_return())
        if interval and self._by_iterations:
            model.logger._row_wanted |= self._iterations % interval == 0 or progress.spent
        elif interval and (self._episodes >= self._next_log or progress.spent):
            self._next_log = _next_multiple(self._episodes, interval)
            model.logger._row_wanted = True
        self._periodic(updated=True)
        self._allow_span()

    def _allow_span(self) -> None:
        """Until the next row of the log, no iteration needs to be heard of."""
        every, watch = self.options.log_interval, self._watch
        watch.may_span, watch.may_finish = sys.maxsize, math.inf
        if self._envs.traits.has_curriculum:
            watch.may_span = 1
        elif every and self._model._logs_by_episodes:
            watch.may_finish = self._next_log - self._episodes
        elif every:
            watch.may_span = every - self._iterations % every

    def _periodic(self, *, updated: bool) -> None:
        """Evaluate, log and save, if it is time."""
        model, steps, passed = self._model, self._progress.steps, self._passed
        self._passed, every = steps, self.options.eval_freq
        if every and self._evaluator:
            if steps // every > passed // every:
                self._evaluator.evaluate()
            self._evaluator.catch_up(self._is_stopped)
        if model.logger._row_wanted:
            self._log(updated)
        if self._checkpoints:
            if saving := model._run.checkpoint_freq:
                due = steps // saving > passed // saving
            else:
                due = self.phases.elapsed - self._saved_at > CHECKPOINT_SECONDS
            if due and not self._progress.spent:
                self._checkpoints.periodic()
                self._saved_at = self.phases.elapsed
        if (every or self._checkpoints) and not self._callback:
            self._set_alarm()

    def _log(self, updated: bool) -> None:
        progress, model, elapsed = self._progress, self._model, self.phases.elapsed
        row = {
            "time/total_timesteps": progress.steps,
            "time/iterations": progress.iterations,
            "time/time_elapsed": round(elapsed, 3),
            "time/fps": round((progress.steps - self._first_step) / elapsed),
            **{f"time/{name}": round(x, 3) for name, x in self.phases.totals().items()},
            **model._episodes.summary(),
            **model._gauges(),
            **self._trainer.gauges(),
        }
        with self.phases.timing("saving"):
            if updated and progress.updates > self._logged_updates:
                row |= {f"train/{name}": value for name, value in self._trainer.metrics().items()}
                row["train/n_updates"] = self._logged_updates = progress.updates
            model.logger._record_all(row)
            model.logger.dump(progress.steps)
        self._logged_step = progress.steps

    def _end(self, finished: bool) -> None:
        model, checkpoints = self._model, self._checkpoints
        self._count_episodes()
        if self._evaluator:
            self._evaluator.catch_up(self._is_stopped, wholly=True)
        if checkpoints and not finished:  # before the closing row, which a resume takes back
            checkpoints.stopped(announce=bool(self._signal.caught))
        if self._signal.caught and not finished:
            return
        unlogged = self.options.log_interval and self._progress.steps > self._logged_step
        if unlogged or model.logger._row_wanted:
            self._log(updated=isinstance(self._trainer, DrivenTrainer))
        if self._callback:
            self._locals.check_unchanged()
            self._callback.on_training_end()
        if checkpoints:
            checkpoints.end(finished)
        if model._run.verbose or self.shows_bar:
            print(self.phases.summary(), file=sys.stdout if model._run.verbose else sys.stderr)

    def get_state(self) -> State:
        logger, left = self._model.logger, self._deadline - self.phases.elapsed
        return {
            **{name: getattr(self, f"_{name}") for name in _COUNTERS},
            "passed": self._passed,
            "seconds_left": left if 0 < left < math.inf else None,
            "phases": self.phases.get_state(),
            **logger._get_state(),
            "logs": self.logs.get_state(),
            "evaluator": self._evaluator and self._evaluator.get_state(),
            "callback": self._callback and callback_state(self._callback),
        }


def _next_multiple(after: int, every: int) -> int:
    return after - after % every + every
