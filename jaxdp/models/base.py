"""What all model forms share: pytree behaviour, batch axes and the discount."""

import abc
import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp import programs
from jaxdp.arrays import (
    Array,
    DType,
    adopt,
    as_array,
    float_dtype,
    for_user,
    is_traced,
    on_host,
    precision_of,
    tracing,
)
from jaxdp.axes import batch_part, common_batch_shape
from jaxdp.models.discounts import DiscountPer, Weighing, read_discounts, refuse_unweighted, weigh
from jaxdp.models.kronecker import Kronecker, as_given
from jaxdp.models.labels import Labels
from jaxdp.models.members import each_member
from jaxdp.models.validation import describe_member, first
from jaxdp.transitions.interface import Transitions, needs_one_discount
from jaxdp.transitions.pairs import Pairs
from jaxdp.transitions.process import Process
from jaxdp.transitions.product import Shocks

if TYPE_CHECKING:
    from jaxdp.models.dense import DenseMDP
    from jaxdp.models.sparse import SparseMDP


VARYING = "_discounts", "_largest_discount", "_amplification"
_ONE_DISCOUNT = dict.fromkeys(("discount_per", *VARYING))


class MDP(abc.ABC):
    """A finite MDP, or a batch of them: an immutable pytree whose leading axes are batch axes.

    This is the base class of all models. ``batch[i]`` is a member, indexed as in an array.

    Examples:
        >>> batch = jaxdp.problems.forest().replace(discount=[0.5, 0.9])
        >>> batch.batch_shape, batch[1]
        ((2,), DenseMDP(states=3, actions=2, discount=0.9, float64))
    """

    _ARRAYS: ClassVar[tuple[str, ...]]
    _STATIC: ClassVar[tuple[str, ...]]

    _discount: Array
    _complement: Array
    #: If the discount varies, `_discounts` holds it, and `_discount` is the β that bounds it.
    discount_per: DiscountPer | None = None
    _discounts: Array | None = None
    _largest_discount: Array | None = None
    _amplification: Array | None = None
    #: False only if every discount is known to be below 1, which spares compiling for γ = 1.
    maybe_undiscounted: bool
    #: Whether ``rewards`` holds costs, so that values are costs and the least is best.
    minimize: bool = False
    #: Names of the states and actions. Outside the pytree, so that new names never recompile.
    labels: Labels | None = None

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._with_keys, cls._unflatten, cls._flatten)

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        fields = self.__dict__
        return [fields[name] for name in self._ARRAYS], tuple(fields[name] for name in self._STATIC)

    def _with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, static = self._flatten()
        keys = [jax.tree_util.GetAttrKey(name.lstrip("_")) for name in self._ARRAYS]
        return list(zip(keys, children, strict=True)), static

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], children: Any) -> Self:
        model = object.__new__(cls)
        model.__dict__.update(zip(cls._ARRAYS + cls._STATIC, (*children, *static), strict=True))
        return model

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"models are immutable; use .replace({name}=...)")

    def _set(self, **fields: Any) -> None:
        self.__dict__.update(fields)

    def _with(self, **fields: Any) -> Self:
        """A copy with other fields, unchecked."""
        children, static = self._flatten()
        model = self._unflatten(static, children)
        model._set(**{"labels": self.labels, **fields})
        return model

    def with_labels(self, labels: Labels | None) -> Self:
        """The same model, whose solutions carry these names."""
        if labels is not None:
            labels.check_sizes(self.num_states, self.num_actions)
        return self._with(labels=labels)

    @property
    @abc.abstractmethod
    def num_states(self) -> int:
        """S, the number of states."""

    @property
    @abc.abstractmethod
    def num_actions(self) -> int:
        """A, the number of actions."""

    @abc.abstractmethod
    def member_axes(self) -> list[str]:
        """For each pytree leaf, the names of the trailing axes that belong to one member."""

    @abc.abstractmethod
    def process(self) -> Process:
        """The algorithms' view of a model without batch axes."""

    def process_of_part(self, first: Array, size: int) -> Process:
        """That of ``size`` states from ``first`` on, if each leaf with states holds only those."""
        return self.process()

    def differentiable_process(self) -> Process:
        """An equal process, whose derivative is finite wherever it does not matter."""
        return self.process()

    @abc.abstractmethod
    def replace(self, **changes: Any) -> Self:
        """A model with some constructor arguments changed. What is unchanged is shared."""

    @abc.abstractmethod
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments from which the constructor builds an equal model."""

    @abc.abstractmethod
    def to_dense(self) -> "DenseMDP":
        """The same model with a probability for every successor, if that fits in memory."""

    @abc.abstractmethod
    def to_sparse(self) -> "SparseMDP":
        """The same model with a list of the possible outcomes, if that fits in memory."""

    def widened(self) -> Self:
        """The same member, computing in float64. Call it with x64 enabled."""
        if self.dtype == np.float64:
            return self
        discount, complement = (x.astype(np.float64) for x in (self._discount, self._complement))
        return self._with(
            _discount=jnp.where(discount > 0.5, 1 - complement, discount),
            _complement=jnp.where(discount > 0.5, complement, 1 - discount),
        )

    def signed(self, values: Any) -> Any:
        """Between the user's values and those of `process`, which always maximises."""
        if not self.minimize or values is None:
            return values
        with precision_of(values.dtype):
            return 0 - values

    @abc.abstractmethod
    def contents(self) -> dict[str, Any]:
        """All that defines the model, by public names: what files and digests are made of."""

    @property
    @abc.abstractmethod
    def sweep_entries(self) -> int:
        """How many transition entries one backup of one member reads."""

    @property
    def transition_storage(self) -> Transitions | None:
        """None if transitions are computed when they are needed."""
        return None

    @property
    def shocks(self) -> Shocks | None:
        """`then`, as the model holds it."""
        return None

    @property
    def then(self) -> list[Kronecker] | None:
        """What takes post-decision states to states, with one matrix in each stage."""
        return as_given(self.shocks)

    def with_one_discount(self) -> Self:
        """For a question in which the discount plays no part: an equal model but for that."""
        return self if self.discount_per is None else self._with(**_ONE_DISCOUNT)

    def require_one_discount(self, name: str) -> None:
        """Refuse a model whose discount varies, on behalf of the function ``name``."""
        if self.discount_per is not None:
            raise ValueError(needs_one_discount(name))

    def sharing_rows(self) -> Self | None:
        """If all members can be backed up by one matrix product, the model that does so."""
        return None

    def outcome_rewards(self, states: Array, actions: Array, outcomes: Array) -> Array | None:
        """``[n], [n], [n] -> [n]``: what each outcome pays; None if a row's outcomes pay alike.

        For a model without batch axes. ``outcomes`` are what a `Transitions.sampler` drew, or -1
        where the row's missing probability ended the episode.
        """
        return None

    def fastest_form(self) -> "MDP":
        """An equal concrete model in the storage that a CPU sweeps fastest."""
        return self

    def _for_solving(self) -> "MDP":
        """`fastest_form`, but never differentiated or handed out, so it may hold derived arrays."""
        return self.fastest_form()

    @property
    def dtype(self) -> np.dtype:
        """The precision in which the model is solved, float32 or float64."""
        return self._discount.dtype

    @property
    def discount(self) -> Array:
        """γ, with the shape of the batch; or as it was given, if there is `discount_per`."""
        if self.discount_per is None:
            return for_user(self._discount)
        if self.discount_per == "state" or self._pairs.names == "SA":
            return for_user(self._discounts)
        with precision_of(self.dtype):
            return self._pairs.to_table(on_host(self._discounts), 0)

    @property
    def _pairs(self) -> Pairs:
        storage = self.transition_storage
        return Pairs(self.num_states, self.num_actions) if storage is None else storage.pairs

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The lengths of the batch axes; ``()`` for a single model."""
        return self._discount.shape

    def _check_names(self, changes: dict[str, Any], names: tuple[str, ...]) -> None:
        for name in changes.keys() - set(names):
            raise TypeError(f"replace got the argument {name!r}; it takes {', '.join(names)}")

    @staticmethod
    def _dtype_for(fields: list[Any], discount: Any) -> np.dtype:
        """A discount has a say only if its derivative could not otherwise be carried."""
        binding = is_traced(discount) and not jax.enable_x64.value
        return float_dtype(*fields, *[discount][:binding])

    def _set_discount(
        self, discount: Any, dtype: DType, batches: dict[str, tuple[int, ...]]
    ) -> None:
        """Store γ with the whole batch's shape, so that ``vmap`` can map over a model."""
        discount = as_array("discount", discount)
        shape = common_batch_shape({**batches, "discount": discount.shape})
        if is_traced(discount):
            with precision_of(discount.dtype):
                discount = discount.astype(jnp.promote_types(discount.dtype, dtype))
                discount = jnp.where((discount >= 0) & (discount <= 1), discount, jnp.nan)
                pair: list[Array] = [
                    jnp.broadcast_to(x, shape).astype(dtype) for x in (discount, 1 - discount)
                ]
            undiscounted = True
        else:
            discount = np.asarray(discount, np.float64)
            if (index := first(~((discount >= 0) & (discount <= 1)))) is not None:
                where = describe_member(index)
                raise ValueError(f"discount{where} is {discount[index]}; it must lie in [0, 1]")
            pair = [np.full(shape, x, dtype) for x in (discount, 1 - discount)]
            undiscounted = bool((discount == 1).any())
        self._set(
            _discount=adopt(pair[0]), _complement=adopt(pair[1]), maybe_undiscounted=undiscounted
        )

    def _set_discounts(
        self, discount: Any, per: Any, dtype: DType, batches: dict[str, Any]
    ) -> None:
        """`_set_discount`, or with ``per`` many discounts, which `_weigh` must then bound."""
        self._set(**_ONE_DISCOUNT)
        if per is None:
            return self._set_discount(discount, dtype, batches)
        per = str(per)  # a file holds it as an array
        discounts = adopt(read_discounts(discount, per, self._pairs, dtype))
        self._set(discount_per=per, _discounts=discounts, _amplification=np.ones((), dtype))
        own = batch_part(discounts, self._discount_axes()["_discounts"])
        self._set_discount(np.ones(own), dtype, batches)
        largest = on_host(discounts).reshape(*own, -1).max(-1)
        self._set(_largest_discount=adopt(largest), maybe_undiscounted=False)

    def _discount_axes(self) -> dict[str, str]:
        if self.discount_per is None:
            return {}
        names = "S" if self.discount_per == "state" else self._pairs.names
        return dict(zip(VARYING, (names, "", ""), strict=True))

    def _weigh(self) -> None:
        """Find β, once the rest of the model is known to be valid."""
        if self.discount_per is None:
            return
        wide = self.dtype == np.float64 or not tracing()
        with precision_of(np.float64 if wide else self.dtype):
            fixed = jax.lax.stop_gradient(self) if is_traced(self) else self
            found = programs.call(_weigh_members, (wide,), fixed)
            if not is_traced(found):
                refuse_unweighted(found := jax.tree.map(np.asarray, found))
            fields = 1 - found.complement, found.complement, found.amplification
            stored = [adopt(as_array("discount", x).astype(self.dtype)) for x in fields]
        self._set(_discount=stored[0], _complement=stored[1], _amplification=stored[2])

    def _discounted(self, process: Process) -> Process:
        """``process``, which has the discount β, with the rest of each discount in its rows."""
        if self._discounts is None:
            return process
        discounts, constants = self._discounts.astype(self.dtype), process.constants
        # A discount above 1 magnifies the rounding of the sum that it multiplies.
        magnified = jnp.ceil(jax.lax.stop_gradient(self._largest_discount)).clip(min=1)
        terms = (constants.terms + 4.0) * magnified.astype(np.float32)
        constants = dataclasses.replace(
            constants, terms=terms, amplification=self._amplification, varying=True
        )
        factors = discounts / self._discount
        spread = process.pairs.spread(factors) if self.discount_per == "state" else factors
        return process.discounted(spread, constants)

    def _with_discount_of(self, source: "MDP") -> Self:
        """For a model just built with the discount of ``source``: what a traced γ leaves out."""
        varies = self.discount_per or source.discount_per
        if varies or not is_traced(source._discount) or self.dtype != source.dtype:
            return self
        with precision_of(self.dtype):
            complement = jnp.broadcast_to(source._complement, self.batch_shape)
        return self._with(_complement=complement, maybe_undiscounted=source.maybe_undiscounted)

    def exact_discount(self) -> Array:
        """γ to the precision that the model holds it, without axes along which it is constant."""
        if is_traced(self._discount):
            return self._discount
        discount = np.asarray(self._discount, np.float64)
        if self.dtype == np.float32:
            stored, complement = discount, np.asarray(self._complement, float)
            fine, coarse = np.where(
                stored > 0.5, (1 - complement, stored), (stored, 1 - complement)
            )
            # On a tie, lean towards the coarser number, so that rebuilding rounds both as before.
            same = (np.float32(fine) == stored) & (np.float32(1 - fine) == complement)
            discount = np.where(same, fine, fine + np.sign(coarse - fine) * 2.0**-52)
        for axis in range(discount.ndim):
            first = discount.take([0], axis)
            if (discount == first).all():
                discount = first
        while discount.shape[:1] == (1,):
            discount = discount[0]
        return discount

    def _own_discount(self, batches: dict[str, tuple[int, ...]]) -> Array:
        """`exact_discount`, but with the batch axes that no other field has."""
        if self.discount_per is not None:
            return self.discount
        discount = self.exact_discount()
        others = np.broadcast_shapes(discount.shape, *batches.values())
        if others == self.batch_shape:
            return discount
        return np.broadcast_to(discount, self.batch_shape)

    def __getitem__(self, index: Any) -> Self:
        """The members at ``index``, which addresses the batch axes as it would an array's."""
        shape = self.batch_shape
        if not shape:
            raise IndexError("this model has no batch axes")
        chosen = np.arange(math.prod(shape)).reshape(shape)[index]
        coordinates = np.unravel_index(chosen, shape)

        def members(leaf: Array, names: str) -> Array:
            if not (own := batch_part(leaf, names)):
                return leaf
            at = zip(coordinates[-len(own) :], own, strict=True)
            return adopt(as_array("field", leaf)[tuple(c % size for c, size in at)])

        leaves, structure = jax.tree.flatten(self)
        with jax.enable_x64(True):
            model = jax.tree.unflatten(structure, map(members, leaves, self.member_axes()))
        return model._with(labels=self.labels)

    def __iter__(self) -> Iterator[Self]:
        """Over the first batch axis. Python's own rule would find a single model empty."""
        if not self.batch_shape:
            raise TypeError("this model has no batch axes to iterate over")
        return map(self.__getitem__, range(self.batch_shape[0]))

    def vmap_axes(self) -> Self:
        """``in_axes`` for ``jax.vmap`` over the first batch axis: None for the shared fields."""
        shape = self.batch_shape
        if not shape:
            raise ValueError("this model has no batch axes")
        leaves, structure = jax.tree.flatten(self)
        owns = map(batch_part, leaves, self.member_axes())
        return jax.tree.unflatten(
            structure, [0 if len(own) == len(shape) else None for own in owns]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # As NumPy arrays: JAX would unpickle its own float64 as float32 while x64 is off.
        children, static = self._flatten()
        return _unpickle, (type(self), static, jax.tree.map(np.asarray, children), self.labels)

    def __repr__(self) -> str:
        if not hasattr(self._discount, "shape"):
            return f"{type(self).__name__}(...)"
        parts = [f"states={self.num_states}", f"actions={self.num_actions}"]
        if self.batch_shape:
            parts.append(f"batch={self.batch_shape}")
        elif self.discount_per:
            parts.append(f"discount_per={self.discount_per!r}")
        elif not is_traced(self._discount):
            parts.append(f"discount={float(self.exact_discount()):.7g}")
        parts += ["minimize"] * self.minimize
        return f"{type(self).__name__}({', '.join(parts)}, {self.dtype})"

    def _repr_html_(self) -> str | None:
        from jaxdp.models.display import model_html  # only notebooks need it

        return model_html(self)


def _weigh_members(wide: bool, mdp: MDP) -> Weighing:
    def member(mdp: MDP) -> Weighing:
        return weigh((mdp.widened() if wide else mdp).process())

    return each_member(member, mdp, tuple(map(len, mdp.member_axes())))


def _unpickle(form: type[MDP], static: Any, children: Any, labels: Labels | None) -> MDP:
    return form._unflatten(static, jax.tree.map(adopt, children)).with_labels(labels)


def cancellation_in_use(
    rewards: Array, terminal: Array | None, cancelled: Array, pairs: Pairs | None = None
) -> Array:
    """``[n]``: the most that cancelled in the reward of an action that can be taken."""
    largest = (pairs or Pairs(*rewards.shape)).max(jnp.where(jnp.isfinite(rewards), cancelled, 0))
    return largest if terminal is None else jnp.where(terminal, 0, largest)
