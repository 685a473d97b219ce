"""Giving an algorithm another `Process` for the same model, to suit a schedule."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.tree_util import register_dataclass

from jaxdp.models.arrays import Array
from jaxdp.models.base import MDP
from jaxdp.models.process import Constants, Costs, Process, TableProcess
from jaxdp.models.rows import MixedRows


@dataclasses.dataclass(frozen=True)
class View:
    """A model in all but its process."""

    mdp: MDP

    def __getattr__(self, name: str) -> Any:
        return getattr(self.mdp, name)

    def widened(self) -> "View":
        return dataclasses.replace(self, mdp=self.mdp.widened())


@dataclasses.dataclass(frozen=True)
class Viewing:
    """``function``, given ``view(mdp, *settings)`` in place of the model."""

    function: Callable
    view: type[View]
    settings: tuple = ()

    def __call__(self, mdp: MDP, *arguments: Any) -> Any:
        return self.function(self.view(mdp, *self.settings), *arguments)


@register_dataclass
@dataclasses.dataclass(frozen=True)
class SharedProcess(TableProcess):
    """Dense rows that many members share under ``vmap``, so that none may copy or factorise them.

    A policy's chain chooses from the product with all rows, which is one matrix product for all.
    """

    @property
    def fits_densely(self) -> bool:
        return False

    @property
    def fits_one_kernel(self) -> bool:
        return False

    @property
    def costs(self) -> Costs:
        backup = super().costs.backup
        return Costs(backup, backup)

    def _restrict(self, policy: Array, constants: Constants) -> Process:
        rows, weights = self.table.rows, policy
        if policy.ndim == 1:
            weights = (policy[:, None] == np.arange(self.num_actions)).astype(self.dtype)
        # Mixed rows are already a chain, which `Block.under` leaves as it is.
        lazy = rows if isinstance(rows, MixedRows) else MixedRows(rows, weights)
        return SharedProcess(constants, dataclasses.replace(self.table, rows=lazy).under(policy))


class SharedDynamics(View):
    def process(self) -> Process:
        process = self.mdp.process()
        assert isinstance(process, TableProcess)
        return SharedProcess(process.constants, process.table)
