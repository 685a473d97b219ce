"""A process with other rewards, terminal states or row sums, whatever its storage."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxdp.arrays import PyTree
from jaxdp.axes import pytree
from jaxdp.transitions.interface import Costs, Scaled
from jaxdp.transitions.pairs import Pairs
from jaxdp.transitions.process import Block, Constants, Process, TableProcess
from jaxdp.transitions.reductions import gather


class Changes(NamedTuple):
    rewards: Array | None = None  # for each pair
    terminal: Array | None = None  # [S]
    factors: Array | None = None  # for each pair: what its row is multiplied by

    def of(self, block: Block) -> Block:
        rows = block.transitions
        return dataclasses.replace(
            block,
            transitions=rows if self.factors is None else Scaled(rows, self.factors),
            rewards=block.rewards if self.rewards is None else self.rewards,
            terminal=block.terminal if self.terminal is None else self.terminal,
        )


def altered(process: Process, changes: Changes, constants: Constants | None = None) -> Process:
    constants = constants or process.constants
    if process.stored is None:
        return _Altered(constants, process, changes)
    return TableProcess(constants, changes.of(process.stored))


@pytree
class _Altered(Process):
    """Changes each block as it is made. Only actions, and no weights, can restrict it."""

    constants: Constants
    base: Process
    changes: Changes

    @property
    def pairs(self) -> Pairs:
        return self.base.pairs

    @property
    def terminal(self) -> Array | None:
        return self.base.terminal if self.changes.terminal is None else self.changes.terminal

    @property
    def fits_densely(self) -> bool:
        return self.base.fits_densely

    @property
    def costs(self) -> Costs:
        return self.base.costs

    def block(self, states: Array) -> Block:
        changes = jax.tree.map(lambda array: gather(array, states), self.changes)
        return changes.of(self.base.block(states))

    def map_blocks[T](self, function: Callable[..., T], *per_state: PyTree) -> T:
        def changed(block: Block, changes: Changes, *own: Any) -> T:
            return function(changes.of(block), *own)

        return self.base.map_blocks(changed, self.changes, *per_state)

    def _restrict(self, policy: Array, constants: Constants) -> Process:
        def chosen(per_pair: Array | None) -> Array | None:
            return None if per_pair is None else self.pairs.choose(per_pair, policy)[:, None]

        rewards, terminal, factors = self.changes
        changes = Changes(chosen(rewards), terminal, chosen(factors))
        return altered(self.base.under(policy), changes, constants)
