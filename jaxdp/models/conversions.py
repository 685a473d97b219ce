"""From one form of stored model to another."""

import math

import numpy as np

from jaxdp.arrays import adopt, is_traced, namespace, on_host, precision_of
from jaxdp.models.dense import DenseMDP
from jaxdp.models.sparse import SparseMDP
from jaxdp.models.table import TableMDP
from jaxdp.models.validation import check_fits
from jaxdp.transitions.borrowed import Borrowed
from jaxdp.transitions.compressed import Compressed
from jaxdp.transitions.dense import Dense
from jaxdp.transitions.packing import pack, take_columns, unpack
from jaxdp.transitions.padded import Padded


def to_sparse(mdp: TableMDP) -> SparseMDP:
    mdp = to_dense(mdp) if isinstance(mdp.transition_storage, Borrowed) else mdp
    storage = mdp.transition_storage
    if isinstance(storage, Padded | Compressed):
        return mdp if isinstance(mdp, SparseMDP) else mdp._as(SparseMDP, storage)
    if not isinstance(storage, Dense):
        successors, probabilities, _ = mdp._outcome_tables()
        return mdp._as(SparseMDP, Padded(successors, probabilities))
    if is_traced(storage):
        raise ValueError("to_sparse needs concrete transitions, to count their non-zeros")
    rows = math.prod(storage.probabilities.shape[:-1])
    check_fits(
        "the sparse form", rows * int(np.asarray(mdp._terms).max()) * (4 + mdp.dtype.itemsize)
    )
    tables = pack(np.asarray(storage.probabilities), mdp.num_states)
    assert tables is not None
    rewards = None
    if mdp.reward_per == "transition":
        with precision_of(mdp.dtype):
            rewards = take_columns(on_host(mdp._rewards), tables[0])
    return mdp._as(SparseMDP, Padded(*map(adopt, tables)), rewards)


def to_dense(mdp: TableMDP) -> DenseMDP:
    storage, size = mdp.transition_storage, mdp.num_states
    if isinstance(storage, Dense):
        return mdp if isinstance(mdp, DenseMDP) else mdp._as(DenseMDP, storage)
    if isinstance(storage, Borrowed):
        with precision_of(mdp.dtype):
            return mdp._as(DenseMDP, Dense(storage.matrix(size)))
    by_transition = mdp.reward_per == "transition"
    members = math.prod(mdp.batch_shape if by_transition else storage.batch_shape)
    each = mdp.dtype.itemsize * (1 + by_transition)
    check_fits("the dense form", members * size * mdp.num_actions * size * each)
    with precision_of(mdp.dtype):
        successors, probabilities, rewards = map(on_host, mdp._outcome_tables())
        transitions = unpack(successors, probabilities, size)
        if by_transition:
            xp = namespace(transitions, rewards)
            merged = take_columns(transitions, successors)
            shares = probabilities / xp.where(merged > 0, merged, 1)
            rewards = unpack(successors, shares * xp.where(shares > 0, rewards, 0), size)
        return mdp._as(DenseMDP, Dense(adopt(transitions)), rewards)
