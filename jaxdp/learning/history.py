"""What a run of model-based learning returns."""

import dataclasses

from jax.tree_util import register_dataclass

from jaxdp.arrays import Array
from jaxdp.learning.experience import Experience


@register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Learned:
    """Learning curves with one entry for each of R rounds, and the final plan.

    Attributes:
        steps: ``[..., R]``, the steps taken by the end of each round.
        mean_rewards: ``[..., R]``, the reward per step in each round, without any bonus.
        episodes: ``[..., R]``, the episodes that finished or were cut off in each round.
        policy: ``[..., S]``, optimal in the final estimate, without any bonus.
        values: ``[..., S]``, its values in that estimate.
        visits: ``[..., S, A]``, how often each pair was tried.
        experience: the counts, from `learn_live`.
    """

    steps: Array
    mean_rewards: Array
    episodes: Array
    policy: Array
    values: Array
    visits: Array
    experience: Experience | None = dataclasses.field(default=None, metadata={"static": True})
