"""A multi-agent model's policies: who plays whom, and where each one comes from."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import canter
from canter.algos.team import Member, Team, obeys_masks
from canter.api import stored_settings
from canter.api.parameters import Parameters
from canter.api.prediction import Predictor
from canter.api.settings import RunSettings
from canter.core import seeds
from canter.core.errors import SettingError, SpaceError, brief, suggestion
from canter.core.records import State
from canter.core.roster import Agent, Roster, Seats, mask_size
from canter.core.spaces import Layout, space_from_state, space_to_state
from canter.data.normaliser import Normaliser
from canter.envs.actions import random_members
from canter.envs.joint import is_script, offered_mask
from canter.ops.devices import Devices

if TYPE_CHECKING:
    from canter.api.assembly import Assembly
    from canter.api.model import Model

_MEANING = ("activation_fn", "features_extractor_class", "normalize_images", "squash_output")
_ALONE = ("prefill", "replay_buffer_class", "replay_shards", "dataset", "plan_horizon")


class Source(NamedTuple):
    """One policy of another model."""

    recipe: State  # builds its networks again
    parameters: Parameters
    observations: Layout
    actions: Layout


def read_source(given: Any, name: str) -> Source:
    """From a model or its path, or a pair of that and a policy's name. `name` is the default."""
    model, wanted = given if isinstance(given, list | tuple) else (given, None)
    model = canter.load(model) if isinstance(model, str | os.PathLike) else model
    if not hasattr(model, "_lineup") or hasattr(model, "partners"):
        raise SettingError(f"{brief(model)} is no model that can play an agent.")
    parameters, lineup = model.get_parameters(), model._lineup
    recipe = {
        "algorithm": model._arguments.algorithm,
        "settings": stored_settings.store(
            stored_settings.plain(model._algorithm.config), tables=True
        ),
        "seed": model._network_seed,
        "normalize": model.normalize,
        "state": None,
    }
    if lineup is None:
        return Source(recipe, parameters, model._observations, model._actions)
    members = lineup.team.members
    learners = [key for key, member in members.items() if member.learns]
    wanted = wanted or (learners[0] if len(learners) == 1 else name)
    if wanted not in members:
        raise SettingError(
            f"{brief(model)} has no policy {wanted!r}. {suggestion(wanted, members)} Name one as "
            "(model, policy)."
        )
    seats, prefix = members[wanted].seats, f"{wanted}/"
    state = seats.roster.state and space_to_state(seats.roster.state.space)
    own = {
        group: {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}
        for group, arrays in parameters.items()
    }
    recipe = lineup.loaded.get(wanted) or recipe | {"seed": lineup.seeds[wanted], "state": state}
    return Source(recipe, own, seats.kind.observations, seats.kind.actions)


def _structure(source: Source) -> Any:
    """What weights depend on for their meaning."""
    settings, names = source.recipe["settings"], [list(x) for x in renamed(source, "").values()]
    options = settings.get("policy_kwargs", {})
    return names, settings.get("value_rescaling"), [options.get(name) for name in _MEANING]


def renamed(source: Source, name: str) -> Parameters:
    """Its weights and statistics, as those of a team's policy."""
    groups = {group: source.parameters.get(group, {}) for group in ("policy", "normalize")}
    return {k: {f"{name}/{key}": x for key, x in own.items()} for k, own in groups.items() if own}


class Lineup:
    def __init__(self, roster: Roster, run: RunSettings, saved: State | None = None) -> None:
        """`saved` is this object's state in a file, which holds all that was loaded."""
        self.roster, self._run = roster, run
        self._seats: dict[str, Predictor] = {}
        self.mapping = roster.assign(run.policy_mapping)
        names = list(dict.fromkeys(self.mapping.values()))
        for name in (*run.policies, *run.frozen):
            if name not in names:
                raise SettingError(f"No agent has the policy {name!r}. {suggestion(name, names)}")
        others = {name: x for name, x in run.policies.items() if not is_script(x)}
        self.sources = {} if saved else {name: read_source(x, name) for name, x in others.items()}
        self.loaded: dict[str, State] = (
            dict(saved["loaded"]) if saved else {k: x.recipe for k, x in self.sources.items()}
        )
        if saved and (self.mapping != saved["mapping"] or others.keys() != self.loaded.keys()):
            raise SettingError(
                "policy_mapping and the loaded policies cannot change on load. Build a new model, "
                "and give it these weights with set_policy."
            )
        self._networks = [name for name in names if name in others or name not in run.policies]
        if not set(self._networks) - {*others, *run.frozen}:
            raise SettingError("Every policy is frozen, scripted or loaded, so none would learn.")

    def assemble(self, cls: type["Assembly"], config: Any, seed: int, devices: Devices) -> Team:
        _check(config)
        self.seeds = {
            x: seeds.derive(seed, seeds.Stream.WEIGHTS, i) for i, x in enumerate(self._networks)
        }
        members = {}
        for name in self._networks:
            agents = tuple(agent for agent, own in self.mapping.items() if own == name)
            how = cls, config, self.seeds[name], self._run.normalize, self.roster.state
            if recipe := self.loaded.get(name):
                how = _rebuilt(recipe)
            kind, state = self.roster.kind_of[agents[0]], how[4]
            if name in self.sources:
                self.check_fits(self.sources[name], name)
            more = {"state": state} if state else {}
            try:
                algorithm = how[0]._assemble(
                    how[1],
                    kind.observations,
                    kind.actions,
                    seed=how[2],
                    normalize=how[3],
                    devices=devices,
                    **more,
                )
            except SpaceError as error:
                raise SpaceError(f"Agent {agents[0]!r}: {error}") from None
            normaliser = Normaliser(algorithm.policy.inputs.shapes, how[3]) if how[3] else None
            learns = not recipe and name not in self._run.frozen
            seats = Seats(self.roster, agents, sees_state=bool(state) and not recipe)
            members[name] = Member(seats, algorithm, normaliser, learns, own=not recipe)
        self.team = Team(config, self.roster, members)
        return self.team

    def check_fits(self, source: Source, name: str) -> None:
        agent = next(agent for agent, own in self.mapping.items() if own == name)
        kind = self.roster.kind_of[agent]
        for theirs, ours in (
            (source.observations, kind.observations),
            (source.actions, kind.actions),
        ):
            if not theirs.matches(ours, exactly=ours.role == "action"):
                raise SpaceError(
                    f"Agent {agent!r} has the {ours.role} space {brief(ours.space)}, and the model "
                    f"for its policy {name!r} was made for {brief(theirs.space)}."
                )

    def copied(self, model: "Model", name: str, source: Any) -> Parameters:
        """What makes the policy `name` a copy of `source`."""
        members = self.team.members
        if name not in members:
            raise SettingError(f"This model has no policy {name!r}. {suggestion(name, members)}")
        is_own = isinstance(source, str) and source in members
        found = read_source((model, source) if is_own else source, name)
        self.check_fits(found, name)
        if _structure(read_source((model, name), name)) != _structure(found):
            raise SettingError(
                f"The policy {name!r} has other networks, or another normalize, than "
                f"{brief(source)}. To play against that one, build the model with "
                f"policies={{{name!r}: ...}}."
            )
        return renamed(found, name)

    @property
    def bystanders(self) -> set[Agent]:
        """The agents whose policies do not learn."""
        return {a for x in self.team.members.values() if not x.learns for a in x.seats.agents}

    def scripted_action(self, agent: Agent, seen: Any, mask: Any, generator: Any) -> Any:
        """None for an agent that has networks."""
        script, actions = (
            self._run.policies.get(self.mapping[agent]),
            self.roster.kind_of[agent].actions,
        )
        if not is_script(script):
            return None
        if callable(script):
            return script(seen)
        mask = offered_mask(seen, {}) if mask is None else mask
        legal = None if mask is None else np.ravel(mask)[None, -mask_size(actions) :] > 0
        return actions.member(random_members(actions, legal, [generator]), 0)

    def is_by_agent(self, observation: Any) -> bool:
        return isinstance(observation, Mapping) and observation.keys() <= self.mapping.keys()

    def seat(self, agent: Agent | None, whole: Predictor) -> Predictor:
        if (name := self._policy_of(agent)) not in self._seats:
            member, share = self.team.members[name], self.team.shares[name]
            kind, policy = member.seats.kind, member.algorithm.policy
            seat = whole.for_part(policy, kind.observations, kind.actions, share.of, member.learns)
            seat.finds_masks = obeys_masks(member) and kind.mask is not None
            seat.sees_state = getattr(member.algorithm.config, "central_critic", False)
            self._seats[name] = seat
        return self._seats[name]

    def _policy_of(self, agent: Agent | None) -> str:
        members = self.team.members
        if agent is None and len(members) == 1:
            return next(iter(members))
        if agent not in self.mapping:
            hint = suggestion(agent, map(str, self.mapping))
            raise SettingError(f"Name an agent with agent=..., and not {brief(agent)}. {hint}")
        if (name := self.mapping[agent]) not in members:
            raise SettingError(f"Agent {agent!r} is scripted: the model has no policy for it.")
        return name

    def settings(self) -> dict[str, Any]:
        """As a file can hold them."""
        policies = dict(self._run.policies)
        for name in self.loaded:
            model, *rest = given if isinstance(given := policies[name], list | tuple) else [given]
            if not isinstance(model, str | os.PathLike):
                policies[name] = [repr(model), *rest] if rest else repr(model)
        return {"policy_mapping": self.mapping, "policies": policies}

    def get_state(self) -> State:
        return {"roster": self.roster.get_state(), "mapping": self.mapping, "loaded": self.loaded}


def predict_each(
    model: "Model",
    observations: Mapping[Agent, Any],
    given: tuple,
    deterministic: bool,
    partner: Any,
) -> tuple[dict[Agent, Any], dict[Agent, Any] | None]:
    """`given` is the state, the episode's start and the masks: each by agent, or one for all."""
    actions, states = {}, {}
    for agent, seen in observations.items():
        state, first, masks = (x.get(agent) if isinstance(x, Mapping) else x for x in given)
        who: Any = {"action_masks": masks, "agent": agent, "partner": partner}
        assert model._lineup is not None
        action = model._lineup.scripted_action(agent, seen, masks, model._predictor._generator)
        if action is None:
            action, states[agent] = model.predict(seen, state, first, deterministic, **who)
        actions[agent] = action
    return actions, {agent: x for agent, x in states.items() if x is not None} or None


def refuse_team_settings(config: Any, run: RunSettings) -> None:
    if run.policy_mapping is not None or run.policies or run.frozen:
        raise SettingError("policy_mapping, policies and frozen need a PettingZoo environment.")
    own = [name for name in ("central_critic", "replay_mode") if hasattr(config, name)]
    config.refuse(own, "a PettingZoo environment")


def _rebuilt(recipe: Mapping[str, Any]) -> Any:
    from canter.api.model import ALGORITHMS

    cls = ALGORITHMS[recipe["algorithm"]]
    values = {
        k: x
        for k, x in stored_settings.restore(recipe["settings"]).items()
        if k not in ("prefill", "dataset")
    }
    state = recipe["state"] and Layout(space_from_state(recipe["state"]), "state")
    return cls, cls._arguments.split(values)[0], recipe["seed"], recipe["normalize"], state


def _check(config: Any) -> None:
    config.refuse([name for name in _ALONE if hasattr(config, name)], "a single-agent environment")
    if getattr(config, "use_masking", None):
        raise SettingError(
            "PettingZoo's masks are obeyed wherever they are offered. Remove use_masking."
        )
    replays = hasattr(config, "replay_mode")
    if (
        not hasattr(config, "gamma")
        or hasattr(config, "offline_steps")
        or hasattr(config, "retrace_lambda")
    ):
        raise SettingError(
            "This algorithm trains one agent. For several, use PPO, APPO, DQN or SAC."
        )
    if replays and (config.asynchronous or getattr(config, "sequence_length", 1) == "episode"):
        raise SettingError(
            "With several agents, a replay is synchronous and its sequences have a length in "
            "steps. For asynchronous learning, use APPO."
        )
