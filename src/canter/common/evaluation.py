from canter.api.evaluation import evaluate_policy

__all__ = ["evaluate_policy"]
