"""What `PartnerPPO` has beyond PPO."""

from typing import Any, Self

from canter.api.families import OnPolicyModel
from canter.api.prediction import Predictor
from canter.api.saving import LOCAL
from canter.api.step_locals import PartnerLocals
from canter.core.errors import SettingError, UsageError, brief
from canter.core.spaces import Layout
from canter.nets.partners import WithPartner


class PartnerModel(OnPolicyModel):
    _step_locals = PartnerLocals

    def _build(self, *arguments: Any) -> None:
        super()._build(*arguments)
        self._seats: dict[int, Predictor] = {}
        if self.freeze_task and self._trainer.normaliser:
            self._trainer.normaliser.frozen = True  # they are part of what the task module sees

    @property
    def _joint(self) -> bool:
        return True

    @property
    def observation_space(self) -> Any:
        return self._observations.space[0]

    def _seat(self, agent: Any, partner: Any) -> Predictor:
        config = self._algorithm.config
        if agent is not None:
            return super()._seat(agent, None)
        if partner is None and len(config.active) > 1:
            raise SettingError(f"Name one of {brief(config.partners)} with partner=...")
        number = config.number_of(config.active[0] if partner is None else partner)
        if number not in self._seats:
            policy = WithPartner(self._algorithm.policy, number)
            own = Layout(self.observation_space, "observation")
            self._seats[number] = self._predictor.for_part(policy, own, self._actions)
        return self._seats[number]

    def adapt(self, partner: Any, env: Any = None, **settings: Any) -> Self:
        """A new model that has a module for a new partner, and learns that alone. Call its `learn`.

        It keeps this model's task module, frozen, and its other partners' modules. `env` is by
        default this model's, and `settings` replace its own.
        """
        if partner in self.partners:
            raise SettingError(f"{partner!r} is already a partner. Give the new one another name.")
        if env is None and (env := self._source or self._env_id) is None:
            raise UsageError("This model has no environment. Pass one to adapt: env=...")
        if self._source is None and env is self._env_id and ":" in str(env):
            raise UsageError(f"Canter imports no module on a file's word. Pass env={env!r}.")
        kept = {k: x for k, x in self._settings().items() if k not in LOCAL or k == "device"}
        own = {"partners": [*self.partners, partner], "active_partners": [partner]}
        values = kept | {"preset": None, "freeze_task": True, "marginal_coef": 0.0} | settings | own
        model = type(self).__new__(type(self))
        model._start(*self._arguments.split(values), env, self._network_seed)
        arrays = self.get_parameters()
        del arrays["policy.optimizer"]
        model.set_parameters(arrays, exact_match=False)
        if self._envs and model._envs and self._envs.identities() & model._envs.identities():
            self._trainer.leave_episodes()
            model._envs.env.midway = self._envs.env.midway  # type: ignore[attr-defined]
        return model
