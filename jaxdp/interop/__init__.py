"""Models that users already have: in Gymnasium, QuantEcon, pymdptoolbox or a table."""

from jaxdp.interop.gym import from_gymnasium, to_gymnasium
from jaxdp.interop.tables import experience_from_table, from_table
from jaxdp.interop.toolboxes import from_mdptoolbox, from_quantecon
from jaxdp.models.labels import Labels

__all__ = [
    "Labels",
    "experience_from_table",
    "from_gymnasium",
    "from_mdptoolbox",
    "from_quantecon",
    "from_table",
    "to_gymnasium",
]
