"""Independent random streams, all from one root seed."""

import enum
import secrets

import numpy as np


class Stream(enum.IntEnum):
    """These numbers decide what a seed gives: add to them, and never renumber."""

    WEIGHTS = 0
    ENVIRONMENT = 1
    NOISE = 2
    SAMPLING = 3
    PREDICTION = 4
    EVALUATION = 5


def fresh_seed() -> int:
    return secrets.randbits(31)


def generator(root: int, stream: Stream, *path: int) -> np.random.Generator:
    """The stream's generator; `path` tells slots or episodes apart."""
    return np.random.default_rng(np.random.SeedSequence(root, spawn_key=(int(stream), *path)))


def derive(root: int, stream: Stream, *path: int) -> int:
    """A seed for other code. It has 31 bits, since many simulators take a C int."""
    return int(generator(root, stream, *path).integers(2**31))
