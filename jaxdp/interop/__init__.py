"""Models that users already have: in Gymnasium, QuantEcon, pymdptoolbox, Storm or a table."""

from jaxdp.interop.gym import from_gymnasium, to_gymnasium
from jaxdp.interop.storm import from_storm
from jaxdp.interop.successors import from_successors
from jaxdp.interop.tables import experience_from_table, from_table
from jaxdp.interop.toolboxes import from_mdptoolbox, from_quantecon
from jaxdp.interop.umb import to_umb
from jaxdp.models.labels import Labels

__all__ = [
    "Labels",
    "experience_from_table",
    "from_gymnasium",
    "from_mdptoolbox",
    "from_quantecon",
    "from_storm",
    "from_successors",
    "from_table",
    "to_gymnasium",
    "to_umb",
]
