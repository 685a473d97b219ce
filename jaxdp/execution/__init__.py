"""How a batch meets the hardware: scheduling, precision and failure."""

from jaxdp.execution.members import map_members

__all__ = ["map_members"]
