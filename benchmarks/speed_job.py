"""One library on one case, alone in this process. `speed.py` starts it and reads its last line."""

import importlib
import json
import sys
import time


def policy_of(case):
    return "CnnPolicy" if "NoFrameskip" in case["env"] else "MlpPolicy"


def make_canter(case):
    import canter

    model = getattr(canter, case["algorithm"])(
        policy_of(case),
        case["env"],
        n_envs=case["n_envs"],
        seed=0,
        device="cpu",
        **case["settings"],
    )
    return model, lambda: model._trainer.progress.gradient_steps


def make_peer(library, case, seed=0):
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    settings = {name: _schedule(value) for name, value in case["settings"].items()}
    if policy_of(case) == "CnnPolicy":
        env = VecFrameStack(make_atari_env(f"ale_py:{case['env']}", case["n_envs"]), 4)
    elif case["env"].endswith(":parallel_env"):
        env = with_supersuit(case)
        seed = None  # SuperSuit fails when it is given a seed
    else:
        kind = SubprocVecEnv if case.get("subprocesses") else None
        env = make_vec_env(case["env"], case["n_envs"], vec_env_cls=kind)
    cls = getattr(library, case["algorithm"])
    return cls(policy_of(case), env, seed=seed, device="cpu", **settings)


def with_supersuit(case):
    import supersuit

    env = importlib.import_module(case["env"].partition(":")[0]).parallel_env()
    agents = supersuit.pettingzoo_env_to_vec_env_v1(env)
    return supersuit.concat_vec_envs_v1(agents, case["n_envs"], base_class="stable_baselines3")


def _schedule(value):
    if not str(value).startswith("lin_"):
        return value
    return lambda remaining: float(value[4:]) * max(remaining, 0)


def make_sb3(case):
    import stable_baselines3

    model = make_peer(stable_baselines3, case)
    optimiser = getattr(model, "critic", model.policy).optimizer
    return model, lambda: int(next(iter(optimiser.state.values()))["step"])


def make_sbx(case):
    import sbx

    model = make_peer(sbx, case)
    state = "actor_state" if case["algorithm"] == "PPO" else "qf_state"
    return model, lambda: int(getattr(model.policy, state).step)


def sample_priorities(case):
    """Minibatches of 32 from a full replay of real steps, each followed by its new priorities."""
    import gymnasium
    import numpy as np

    import canter
    from canter.core.records import Update

    env = gymnasium.make_vec("CartPole-v1", 500)
    filling = {"buffer_size": case["items"], "gradient_steps": 0, "train_freq": 50}
    model = canter.DQN("MlpPolicy", env, prioritized=True, learning_starts=0, seed=0, **filling)
    replay, request = model.learn(case["items"])._trainer.store, Update(32, beta=0.5)
    errors = np.random.default_rng(0).exponential(size=(case["steps"], 32))
    replay.sample(request)
    started = time.perf_counter()
    for row in errors:
        replay.feedback(replay.sample(request), row)
    speed = round(case["steps"] / (time.perf_counter() - started), 1)
    print(json.dumps({"steps": case["steps"], "speed": speed}))


def main():
    library, case = sys.argv[1], json.loads(sys.argv[2])
    if library == "sampling":
        return sample_priorities(case)
    model, gradient_steps = globals()[f"make_{library}"](case)
    if case["warm_up"]:
        model.learn(case["warm_up"])
    steps, done = model.num_timesteps, gradient_steps() if case["warm_up"] else 0
    started = time.perf_counter()
    model.learn(case["steps"], reset_num_timesteps=not case["warm_up"])
    done = gradient_steps() - done  # which also waits for the device
    seconds, steps = time.perf_counter() - started, model.num_timesteps - steps
    print(json.dumps({"steps": steps, "gradient_steps": done, "speed": round(steps / seconds, 1)}))


if __name__ == "__main__":
    main()
