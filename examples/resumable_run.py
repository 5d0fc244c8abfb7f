"""A run that survives being killed. Stop it at any moment, and start it again."""

from pathlib import Path

import canter

FOLDER = Path("runs/pendulum")


def main(steps=20_000):
    if any(FOLDER.glob("checkpoints/*.zip")):
        model = canter.resume(FOLDER)
    else:
        model = canter.SAC(
            "auto", "Pendulum-v1", preset="auto", run_dir=FOLDER, checkpoint_freq=2_000
        )
        model.learn(steps, progress_bar=True, eval_freq=steps // 4)
    print(f"{model.num_timesteps:,} steps are done. To see them: canter report {FOLDER}")
    return model


if __name__ == "__main__":
    main()
