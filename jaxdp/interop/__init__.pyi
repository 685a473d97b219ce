from .gym import from_gymnasium as from_gymnasium, to_gymnasium as to_gymnasium
from .storm import from_storm as from_storm
from .successors import from_successors as from_successors
from .tables import (
    Labels as Labels,
    experience_from_table as experience_from_table,
    from_table as from_table,
)
from .toolboxes import from_mdptoolbox as from_mdptoolbox, from_quantecon as from_quantecon
from .umb import to_umb as to_umb
