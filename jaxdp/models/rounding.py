"""How far the probabilities that people write down can lie from the ones that they mean."""

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

# With fewer decimals, a row that misses 1 is as likely to be mistyped as rounded.
_FEWEST_DECIMALS = 3


def written_error(probabilities: ArrayLike) -> np.ndarray:
    """The most that each entry can differ from the number that it was rounded from.

    That is half a unit of its last decimal, if it has at least three and no more than its dtype
    holds, and otherwise 0. The result is float64 and has the shape of ``probabilities``. A row
    that misses 1 by at most the sum of these, plus the rounding of its own sum, may be rescaled.

    >>> written_error([0.333, 0.1667, 0.5, 0.33]).tolist()
    [0.0005, 5e-05, 0.0, 0.0]
    """
    given = np.asarray(probabilities)
    errors = np.zeros(given.size)
    if jnp.issubdtype(given.dtype, jnp.floating):
        limits = jnp.finfo(given.dtype)
        entries = given.astype(np.float64).ravel()
        undecided = np.flatnonzero((entries > 0) & (entries < 1))
        for decimals in range(_FEWEST_DECIMALS - 1, limits.precision + 1):
            rest = entries[undecided]
            # Not an equality, because 33.3 / 100 is not the float nearest to 0.333.
            written = abs(rest.round(decimals) - rest) <= float(limits.eps) * rest
            if decimals >= _FEWEST_DECIMALS:
                errors[undecided[written]] = 0.5 / 10**decimals
            undecided = undecided[~written]
    return errors.reshape(given.shape)


def remainder_error(dtype: DTypeLike) -> float:
    """How far below 0 rounding can take a remainder such as ``1 - 0.8 - 0.2``.

    A negative probability that is no larger than this in size counts as 0.
    """
    return 4 * float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0.0
