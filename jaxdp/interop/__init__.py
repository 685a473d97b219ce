"""Models that users already have: in Gymnasium, QuantEcon, pymdptoolbox or a table."""

from jaxdp.interop.gym import from_gymnasium, to_gymnasium
from jaxdp.interop.tables import from_table
from jaxdp.interop.toolboxes import from_mdptoolbox, from_quantecon

__all__ = ["from_gymnasium", "from_mdptoolbox", "from_quantecon", "from_table", "to_gymnasium"]
