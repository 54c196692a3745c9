from .mixture import MixedData

__all__ = ["MixedData"]
