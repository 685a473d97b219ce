"""Questions about reaching a set of states."""

from typing import Any, Unpack

import numpy as np

from jaxdp.arrays import Array, adopt, as_array, on_host
from jaxdp.axes import common_batch_shape
from jaxdp.models.base import MDP
from jaxdp.models.labels import values_positions
from jaxdp.models.table import TableMDP
from jaxdp.models.validation import as_mask, batch_axes
from jaxdp.runtime.options import Options
from jaxdp.solution import Solution
from jaxdp.solvers import arguments
from jaxdp.solvers.run import run
from jaxdp.solvers.undiscounted import Fastest
from jaxdp.solvers.undiscounted.reaching import Reaching


def reach_probability(
    mdp: MDP, goal: Any, avoid: Any = None, minimize: bool = False, **options: Unpack[Options]
) -> Solution:
    """The best or worst chance of reaching ``goal``.

    It is the least solution of v = max_a P v, or of v = min_a P v, that is 1 on the goal.
    Rewards and the discount play no part, but forbidden actions stay forbidden. An episode that
    ends anywhere else has missed the goal.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        goal: A mask ``[..., S]``, a Series or dictionary of booleans by state, or the name of
            one of the masks in the model's labels.
        avoid: Another mask. Entering one of its states first counts as missing the goal, unless
            that state is in ``goal`` too.
        minimize: Find the policy that is least likely to reach the goal.
        **options: See `Options`. Pass ``rtol`` to prove the digits of a tiny chance.

    Returns:
        ``values[..., S]`` within ``error_bound[...]`` of the true chances, and a
        ``policy[..., S]`` whose own chances are as close to them.

    Examples:
        >>> solution = reach_probability(jaxdp.problems.gambler(), np.arange(101) == 100)
        >>> solution.values[[25, 50, 75]].round(6)
        array([0.16, 0.4 , 0.64])
    """
    masks = {"goal": _mask(mdp, "goal", goal)}
    if avoid is not None:
        masks["avoid"] = _mask(mdp, "avoid", avoid)
    algorithm = Reaching(Fastest(), masks["goal"], bool(minimize), mdp.minimize)
    return run(_ending_at(mdp, masks), algorithm, options)


def shortest_path(mdp: MDP, goal: Any, **options: Unpack[Options]) -> Solution:
    """The best expected total among the policies that reach ``goal`` with probability 1.

    That is the highest total reward, or the least total cost for a model with ``minimize=True``.
    The discount plays no part. Neither staying in a free loop nor ending elsewhere is an option.

    Args:
        mdp: A model, or a batch of them with axes ``...``.
        goal: A mask ``[..., S]``, a Series or dictionary of booleans by state, or the name of
            one of the masks in the model's labels.
        **options: See `Options`.

    Returns:
        ``values[..., S]`` within ``error_bound[...]`` of the true totals, and a ``policy[..., S]``
        that surely arrives and loses at most twice that. A state from which no policy is sure to
        arrive has the value -inf, or +inf for costs.

    Examples:
        >>> shortest_path(jaxdp.problems.corridor(), [True, False, False, False]).values.round(6)
        array([ 0., -1., -2., -3.])
    """
    goal = _mask(mdp, "goal", goal)
    return run(_ending_at(mdp, {"goal": goal}), Fastest(goal=goal), options)


def _mask(mdp: MDP, name: str, given: Any) -> Array:
    size = arguments.model(mdp).num_states
    if isinstance(given, str):
        if given not in (named := mdp.labels.masks if mdp.labels else {}):
            raise ValueError(
                f"{name} is {given!r}, but the model's named sets of states are {list(named)}; "
                "pass one of those, or a mask of booleans"
            )
        given = named[given]
    mask = as_mask(
        name, as_array(name, values_positions(mdp.labels, size, given, np.ones(size, bool)))
    )
    batch_axes(name, mask, "S", (size,))
    return mask != 0


def _ending_at(mdp: MDP, masks: dict[str, Array]) -> TableMDP:
    """The undiscounted model in which the states of ``masks`` are terminal too."""
    mdp = mdp.with_one_discount()
    table = mdp if isinstance(mdp, TableMDP) else mdp.to_sparse()
    batches = {name: mask.shape[:-1] for name, mask in masks.items()}
    shape = common_batch_shape({"the model": mdp.batch_shape, **batches})
    terminal = False if table.terminal is None else on_host(table.terminal)
    for mask in masks.values():
        terminal = mask | terminal
    # More terminal states cannot make a model invalid, so nothing is checked again.
    table = table._with(_terminal=adopt(terminal))
    table._set_discount(1.0, table.dtype, {"the model": shape})
    return table
