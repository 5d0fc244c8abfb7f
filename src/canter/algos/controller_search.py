"""One generation of CMA-ES (Hansen 2016) over a policy's first vector of weights."""

from typing import Any

import numpy as np

from canter.algos.es import returns_of
from canter.core import seeds
from canter.core.protocols import Advanced, Context, LearnerState, Outcome
from canter.core.records import Progress, Scores, Trial


def search(config: Any, state: LearnerState, progress: Progress, context: Context) -> Advanced:
    """The generation's best is kept only if, on fresh episodes, it beats the one kept so far."""
    from cmaes import CMA  # which imports scipy.stats, and would add a third to every start

    generation, notes = int(progress.parts.get("controller", 0)), context.store.notes
    start = np.asarray(context.params.weights, np.float64)
    strategy = CMA(start, config.sigma, population_size=config.population_size)
    if generation:
        own = strategy.__getstate__()
        strategy.__setstate__(
            own
            | {
                k: np.copy(x)[()] if isinstance(x, np.ndarray) else x
                for k, x in notes["cma"].items()
                if k in own
            }
        )
    generator = seeds.generator(context.seed, seeds.Stream.EVALUATION, generation)
    strategy.reseed_rng(int(generator.integers(2**31)))
    candidates = np.array([strategy.ask() for _ in range(config.population_size)])

    def play(rows: np.ndarray, episodes: int) -> list[Scores]:
        """Every row meets the same episodes."""
        own = np.tile(generator.integers(2**31, size=episodes), len(rows)).tolist()
        rows, group = rows.astype(np.float32).repeat(episodes, 0), context.group
        parts = (slice(at, at + group) for at in range(0, len(rows), group))
        trials = [Trial(own[part], config.max_episode_steps, rows[part]) for part in parts]
        return context.play(context.params, trials)

    found = play(candidates, config.episodes_per_candidate)
    scores = np.concatenate(list(map(returns_of, found))).reshape(len(candidates), -1).mean(1)
    strategy.tell(list(zip(candidates, (-scores).tolist())))
    notes["cma"] = strategy.__getstate__()
    leader = candidates[scores.argmax()]
    episodes = [x for each in play(leader[None], config.n_test_episodes) for x in each.episodes]
    score, kept = (
        float(np.mean([x.reward for x in episodes])),
        progress.parts.get("best_return", -np.inf),
    )
    if score >= kept:
        state, kept = state._replace(weights=(leader.astype(np.float32), *state.weights[1:])), score
    terms = {
        "population_return": float(scores.mean()),
        "retested_return": score,
        "best_return": kept,
    }
    parts = {"controller": generation + 1, "best_return": kept}
    return Advanced(Outcome(state, None, 1, 1, lambda: terms), episodes, parts)
