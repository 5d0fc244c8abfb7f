from canter.core.schedules import LinearSchedule

__all__ = ["LinearSchedule"]
