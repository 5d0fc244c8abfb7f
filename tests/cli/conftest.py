import sys
from pathlib import Path

import gymnasium
import pytest

from canter.cli.main import main

MAZE = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

print("the maze was imported")

class Maze(CartPoleEnv):
    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.count = fault, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.count += 1
        if self.count == 20 and self.fault:
            reward = float("nan") if self.fault == "reward" else 1 / 0
        return observation, reward, *rest

gymnasium.register("Maze-v0", Maze, max_episode_steps=200)
"""


@pytest.fixture
def canter(capsys, monkeypatch):
    """Runs the command in this process, in a folder with the user's own module."""
    Path("maze.py").write_text(MAZE)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        try:
            status = main(words)
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    yield run
    sys.modules.pop("maze", None)
    gymnasium.registry.pop("Maze-v0", None)
