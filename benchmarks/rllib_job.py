"""RLlib's APPO, in an environment of its own. `scaling.py` starts it and reads its last line."""

import json
import os
import sys
import time

import ray
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig


def main(work):
    cores = len(os.sched_getaffinity(0))
    ray.init("local", include_dashboard=False, num_cpus=cores + work["workers"], num_gpus=0)
    model = DefaultModelConfig(
        fcnet_hiddens=[64, 64], fcnet_activation="tanh", vf_share_layers=False
    )
    algorithm = (
        APPOConfig()
        .environment("CartPole-v1")
        .env_runners(
            num_env_runners=work["workers"],
            num_envs_per_env_runner=work["n_envs"] // work["workers"],
            rollout_fragment_length=work["n_steps"],
        )
        .learners(num_learners=0)
        .training(
            train_batch_size_per_learner=work["n_envs"] * work["n_steps"],
            circular_buffer_iterations_per_batch=work["n_epochs"],
        )
        .rl_module(model_config=model)
        .reporting(min_time_s_per_iteration=work["seconds"])
        .build_algo()
    )

    def counts():
        result = algorithm.train()
        sampled = result["env_runners"]["num_env_steps_sampled_lifetime"]
        trained = result["learners"]["default_policy"]["num_module_steps_trained_lifetime"]
        return time.perf_counter(), float(sampled), float(trained)

    seconds, steps, trained = (after - before for before, after in zip(counts(), counts()))
    found = {
        "steps": steps,
        "passes": round(trained / steps, 2),
        "speed": round(steps / seconds, 1),
    }
    print(json.dumps({**found, "ray": ray.__version__}), flush=True)
    algorithm.stop()
    ray.shutdown()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
