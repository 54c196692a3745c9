"""For plugins' commands: the arguments and the output of lmloom's own, so that all agree."""

from lmloom._cli.options import AsJson, Device, ModelName
from lmloom._cli.output import write, write_figures, write_json

__all__ = ["AsJson", "Device", "ModelName", "write", "write_figures", "write_json"]
