"""Control of two queues in series: a model that mixes slowly."""

import numpy as np

from jaxdp.models import DenseMDP, SparseMDP
from jaxdp.problems.parameters import Parameter, check_sizes, namespace, real


def tandem_queue(
    capacity: int = 9,
    *,
    arrival_rate: Parameter = 1.0,
    slow_rate: Parameter = 0.8,
    fast_rate: Parameter = 1.6,
    holding_cost: Parameter = 0.1,
    fast_cost: Parameter = 1.0,
    discount: Parameter = 0.99,
    sparse: bool = False,
) -> DenseMDP | SparseMDP:
    """Jobs pass through two servers, each of which can run slow or, at a cost, fast.

    The state is `first * (capacity + 1) + second`, from the two queue lengths, and the action is
    `2 * first_is_fast + second_is_fast`. In one step a job arrives, a server finishes one, or
    nothing happens, in proportion to the rates (uniformisation). A full first queue turns arrivals
    away, and a full second queue blocks the first server. A step costs `holding_cost` for each job
    and `fast_cost` for each fast server.

    Args:
        capacity: the most jobs that each queue holds.
        arrival_rate: ``[...]``, at which jobs join the first queue.
        slow_rate: ``[...]``, at which a slow server finishes jobs.
        fast_rate: ``[...]``, at which a fast server does.
        holding_cost: ``[...]``, for each job and step.
        fast_cost: ``[...]``, for each fast server and step.
        discount: ``[...]``, from 0 to 1.
        sparse: whether to return a `SparseMDP` instead of a `DenseMDP`.

    Returns:
        A model with ``(capacity + 1)²`` states and 4 actions, whose rewards are minus the costs.

    Examples:
        >>> tandem_queue(9, sparse=True)
        SparseMDP(states=100, actions=4, discount=0.99, float64)
    """
    check_sizes(1, capacity=capacity)
    length = capacity + 1
    state = np.arange(length**2, dtype=np.int32)
    first, second = np.divmod(state, length)
    after_event = np.stack(
        [
            np.where(first < capacity, state + length, state),
            np.where((first > 0) & (second < capacity), state - length + 1, state),
            np.where(second > 0, state - 1, state),
            state,
        ],
        axis=-1,
    )
    successors = np.broadcast_to(after_event[:, None], (state.size, 4, 4))

    is_fast = np.array(np.divmod(np.arange(4), 2))  # [server, action]
    arrival = real("arrival_rate", arrival_rate, 2, low=0)
    slow = real("slow_rate", slow_rate, 2, low=0)
    fast = real("fast_rate", fast_rate, 2, low=0)
    xp = namespace(arrival, slow, fast)
    service = [xp.where(server, fast, slow) for server in is_fast]
    idle = sum(xp.maximum(slow, fast) - rate for rate in service)
    rates = xp.stack(xp.broadcast_arrays(arrival, *service, idle), axis=-1)
    probabilities = rates / rates.sum(-1, keepdims=True)
    probabilities = xp.broadcast_to(probabilities, rates.shape[:-3] + successors.shape)

    holding = real("holding_cost", holding_cost, 2) * (first + second)[:, None]
    effort = real("fast_cost", fast_cost, 2) * is_fast.sum(0)
    mdp = SparseMDP(successors, probabilities, -(holding + effort), discount, reward_per="action")
    return mdp if sparse else mdp.to_dense()
