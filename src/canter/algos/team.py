"""Several policies as one algorithm. Each has its own learner, and they follow one plan."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from canter.core import seeds
from canter.core.errors import SettingError
from canter.core.protocols import LearnerState, Outcome
from canter.core.records import Arrays, Observation, Params, Progress, Update
from canter.core.roster import Roster, Seats
from canter.data.lanes import Shard, SplitReplay
from canter.data.normaliser import Normaliser
from canter.data.ring import Shape
from canter.data.team_stores import Independent, Learning, Lockstep, TeamNormaliser
from canter.data.turns import Cut, Turns
from canter.data.views import FixedSequences
from canter.nets.team import Part, Share, TeamPolicy


class Member(NamedTuple):
    seats: Seats
    algorithm: Any
    normaliser: Normaliser | None
    learns: bool
    own: bool = True  # it has the team's config, and an optimiser; a loaded one has neither


def _slices(sizes: Iterable[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)])))


class Team:
    def __init__(self, config: Any, roster: Roster, members: Mapping[str, Member]) -> None:
        self._roster, self.members = roster, members
        self._learners = {name: each for name, each in members.items() if each.learns}
        self._lead = next(iter(self._learners.values())).algorithm
        algorithms = [each.algorithm for each in members.values()]
        vectors = _slices(len(each.packings) for each in algorithms)
        statistics = _slices(len(each.policy.inputs.normalised) for each in algorithms)
        self.shares = dict(zip(members, map(Share, vectors, statistics)))
        self._moments = {k: x.algorithm.initial_optimiser() for k, x in members.items() if x.own}
        self._optimisers = dict(zip(self._moments, _slices(map(len, self._moments.values()))))
        self.packings = [
            (f"{name}/{prefix}", packing)
            for name, each in members.items()
            for prefix, packing in each.algorithm.packings
        ]
        self._replays = hasattr(config, "replay_mode")
        self.policy = TeamPolicy(roster, [self._part(name, False) for name in members])
        self.behaviour = TeamPolicy(roster, [self._part(x, members[x].learns) for x in members])
        own = {name: each.normaliser for name, each in members.items() if each.normaliser}
        self.normaliser = TeamNormaliser(own) if own else None

    def _part(self, name: str, learns: bool) -> Part:
        member = self.members[name]
        algorithm, masks = member.algorithm, obeys_masks(member)
        policy = algorithm.behaviour if learns else algorithm.policy
        how = masks, not member.learns, learns, learns and not self._replays
        return Part(member.seats, policy, self.shares[name], *how)

    @property
    def config(self) -> Any:
        return self._lead.config

    @config.setter
    def config(self, config: Any) -> None:
        for member in self.members.values():
            if member.own:
                member.algorithm.config = config

    def epsilon(self, progress: Progress) -> float:
        return self._lead.epsilon(progress)

    def initial_weights(self) -> Arrays:
        return sum((each.algorithm.initial_weights() for each in self.members.values()), ())

    def initial_optimiser(self) -> Arrays:
        return sum(self._moments.values(), ())

    def next(self, progress: Progress) -> Any:
        command = self._lead.next(progress)
        return command._replace(ahead=None) if isinstance(command, Update) else command

    def update(
        self,
        state: LearnerState,
        batch: Mapping[str, Any],
        progress: Progress,
        params: Params,
        reward_scale: Any,
    ) -> Outcome:
        weights, optimiser, outcomes = list(state.weights), list(state.optimiser), {}
        for name, own in batch.items():
            share, moments = self.shares[name], self._optimisers[name]
            before = LearnerState(state.weights[share.vectors], state.optimiser[moments])
            scale = reward_scale.get(name) if reward_scale else None
            update = self.members[name].algorithm.update
            outcomes[name] = outcome = update(before, own, progress, share.of(params), scale)
            if outcome.fault:
                return Outcome(state, f"{outcome.fault} of the policy {name!r}", 0, 0, dict)
            weights[share.vectors], optimiser[moments] = outcome.state

        def metrics() -> dict[str, float]:
            return {f"{k}/{key}": x for k, y in outcomes.items() for key, x in y.metrics().items()}

        errors = {name: x.errors for name, x in outcomes.items() if x.errors is not None}
        updates, steps = (max(each) for each in zip(*(x[2:4] for x in outcomes.values())))
        after = LearnerState(tuple(weights), tuple(optimiser))
        return Outcome(after, None, updates, steps, metrics, errors or None)

    def make_store(self, seed: int, shape: Shape) -> Independent | Lockstep:
        config, learning = self.config, self._learning(shape.slots)
        if self._replays and config.replay_mode == "lockstep":
            return self._lockstep(learning, seed, shape)
        stores = {}
        for index, (name, member) in enumerate(self._learners.items()):
            kind, own_seed = member.seats.kind, seeds.derive(seed, seeds.Stream.SAMPLING, index)
            own = Shape(kind.observations, kind.actions, 1)
            if not self._replays:
                stores[name] = member.algorithm.make_store(own_seed, own)
                continue
            make, count = (
                config.lanes(own_seed, own, shape.slots),
                shape.slots * len(member.seats.agents),
            )
            shard = Shard({lane: make(lane) for lane in range(count)})
            stores[name] = SplitReplay(shard, count, 1, own_seed, config.mix_in)
        return Independent(learning, stores, lambda: self.config.gamma)

    def _learning(self, slots: int) -> dict[str, Learning]:
        states = {k: len(x.algorithm.policy.initial_state(1)) for k, x in self._learners.items()}
        states = dict.fromkeys(states, 0) if self._replays else states
        places = _slices(_count_extras(x) + states[name] for name, x in self._learners.items())
        return {
            name: Learning(
                Turns(Cut(member.seats, obeys_masks(member), extras, states[name])),
                member.normaliser,
                self.shares[name].of,
                member.algorithm.noise if self._replays else None,
            )
            for (name, member), extras in zip(self._learners.items(), places)
        }

    def _lockstep(self, learning: dict[str, Learning], seed: int, shape: Shape) -> Lockstep:
        config, n = self.config, self.config.n_steps
        if self._roster.in_turns:
            raise SettingError(
                "replay_mode='lockstep' needs a parallel environment: agents that take turns share "
                "no time steps."
            )
        length, stride, burn_in, state = 1, 1, None, ()
        if config.recurrent:
            (length, overlap, burn_in), stored = config.window, config.stored_state
            stride, parts = length - overlap, self.behaviour.initial_state(1)
            state = (sum(part.size for part in parts),) * stored  # type: ignore[assignment]
        view = FixedSequences(length + n - 1, length + n - 1 - stride, burn_in or 0, state, 1)
        replay = config.replay(seed, shape, view)
        return Lockstep(learning, replay, lambda: self.config.gamma, (burn_in, n), seed)


def obeys_masks(member: Member) -> bool:
    return getattr(member.algorithm.config, "use_masking", None) is not False


def _count_extras(member: Member) -> int:
    algorithm, policy = member.algorithm, member.algorithm.behaviour
    weights, *others = algorithm.initial_weights()
    leaves = algorithm.policy.inputs.layout.leaves
    shapes = tuple(
        np.zeros(leaves[i].shape, np.float32) for i in algorithm.policy.inputs.normalised
    )
    seen = tuple(
        map(np.ndarray.astype, member.seats.kind.observations.zeros(1), policy.input_dtypes)
    )
    noise = tuple(np.zeros((1, *each.shape), np.float32) for each in policy.noise)
    given = policy.initial_state(1), Observation(seen), np.zeros(1, bool), noise
    return len(
        jax.eval_shape(policy.act, Params(weights, shapes, shapes, tuple(others)), *given)[2]
    )
