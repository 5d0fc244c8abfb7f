"""One library on one case, alone in this process. `speed.py` starts it and reads its last line."""

import json
import sys
import time


def make_canter(case):
    import canter

    model = getattr(canter, case["algorithm"])(
        "MlpPolicy", case["env"], n_envs=case["n_envs"], seed=0, device="cpu", **case["settings"]
    )
    return model, lambda: model._trainer.progress.gradient_steps


def make_peer(library, case):
    from stable_baselines3.common.env_util import make_vec_env

    settings = {name: _schedule(value) for name, value in case["settings"].items()}
    env = make_vec_env(case["env"], case["n_envs"])
    return getattr(library, case["algorithm"])("MlpPolicy", env, seed=0, device="cpu", **settings)


def _schedule(value):
    if not str(value).startswith("lin_"):
        return value
    return lambda remaining: float(value[4:]) * max(remaining, 0)


def make_sb3(case):
    import stable_baselines3

    model = make_peer(stable_baselines3, case)
    return model, lambda: int(next(iter(model.policy.optimizer.state.values()))["step"])


def make_sbx(case):
    import sbx

    model = make_peer(sbx, case)
    return model, lambda: int(model.policy.actor_state.step)


def main():
    library, case = sys.argv[1], json.loads(sys.argv[2])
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
