"""Removing what policy iteration cannot handle: states that lose for ever, and free loops."""

import numpy as np

from jaxdp.chains.components import (
    Graph,
    Work,
    approach,
    end_components,
    grouped,
    pointers,
    reaching,
    reaching_surely,
    sparse,
)
from jaxdp.solvers.ordered.improvement import Outcome, improve
from jaxdp.solvers.ordered.sweeps import LOWER, Rule


def solve_loops(graph: Graph, bounds: np.ndarray, rule: Rule) -> Work[Outcome]:
    """Solve any model, given the ``bounds[2, S]`` of its terminal states."""
    labels, free = yield from end_components(graph, graph.rewards == 0)
    havens = graph.terminal & (bounds[LOWER] > -np.inf)
    if not rule.must_end:
        havens |= graph.any_pair(free)
    order, doomed = (yield from reaching_surely(graph, havens)), np.ones(graph.size, bool)
    doomed[order] = False

    if not rule.must_end and (graph.rewards[doomed.take(graph.owners)] > 0).any():
        outcome = yield from _check_losses(graph, doomed, rule)
        if not outcome.proved:
            return outcome

    # The states of a free component have one value, so they count as one state. Numbering them
    # in the order of the sweeps lets those read memory in order.
    numbers = np.full(graph.size, graph.size - 1, np.int32)
    numbers[labels.take(order)] = np.arange(len(order))
    labels = numbers.take(labels)
    usable = ~graph.any_entry(doomed.take(graph.moves.indices)) & ~doomed.take(graph.owners)
    pairs = np.flatnonzero(usable & ~(free & rule.must_end))
    owners = labels.take(graph.owners)
    pairs = grouped(owners, pairs)
    rows = graph.moves[pairs]
    merged = Graph(
        pointers(np.bincount(owners.take(pairs), minlength=graph.size)),
        sparse(rows.data, labels.take(rows.indices), rows.indptr, graph.size),
        graph.rewards[pairs],
    )
    ends = np.zeros_like(bounds)
    ends[:, labels.take(order)] = bounds.take(order, 1)
    outcome = yield from improve(merged, ends, rule)

    policy, exits = graph.starts[:-1].copy(), pairs[outcome.policy[~merged.terminal]]
    if (free & ~graph.loops).any():
        inside, leaves = np.flatnonzero(free), np.zeros(graph.size, bool)
        leaves[graph.owners[exits]] = True
        roaming = graph.only(inside)
        walk = approach(roaming, reaching(roaming, leaves))
        policy[walk >= 0] = inside[walk[walk >= 0]]
    policy[graph.owners[exits]] = exits
    bounds = np.where(doomed, -np.inf, outcome.bounds.take(labels, 1))
    return Outcome(bounds, policy, outcome.proved)


def _check_losses(graph: Graph, doomed: np.ndarray, rule: Rule) -> Work[Outcome]:
    """Show that every loop among these states loses: it does if stopping at will is bounded."""
    from scipy.sparse import eye_array, vstack

    _, inside = yield from end_components(graph, doomed.take(graph.owners))
    owners = np.r_[graph.owners[inside], np.arange(graph.size)]
    order = np.argsort(owners, kind="stable")
    stopping = Graph(
        pointers(np.bincount(owners)),
        vstack([graph.moves[inside], eye_array(graph.size, format="csr")], format="csr")[order],
        np.r_[graph.rewards[inside], np.zeros(graph.size)][order],
    )
    outcome = yield from improve(stopping, np.zeros((2, graph.size)), rule)
    return outcome._replace(policy=graph.starts[:-1])
