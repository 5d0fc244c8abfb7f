from canter.core.action_noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise

__all__ = ["NormalActionNoise", "OrnsteinUhlenbeckActionNoise"]
