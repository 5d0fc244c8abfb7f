from canter.api.callbacks import BaseCallback, CallbackList, ConvertCallback

__all__ = ["BaseCallback", "CallbackList", "ConvertCallback"]
