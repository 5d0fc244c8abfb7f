from canter.envs.atari import AtariWrapper

__all__ = ["AtariWrapper"]
