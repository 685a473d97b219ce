"""The memory that compiled programs for large models need."""

import jax
import numpy as np
import pytest

import jaxdp


@pytest.mark.parametrize("outcomes", [4, 20, 100])
def test_a_sparse_sweep_has_no_temporary_the_size_of_the_table(outcomes):
    mdp = jaxdp.problems.garnet(5000, 4, outcomes, sparse=True)
    with jax.enable_x64(True):
        program = jax.jit(jaxdp.bellman_backup).lower(mdp, np.zeros(5000)).compile()
    assert program.memory_analysis().temp_size_in_bytes < mdp.probabilities.nbytes / 3
