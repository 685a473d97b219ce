"""A user's function as it was when a model was built: traced then, and only replayed afterwards."""

import contextlib
import copy
import dataclasses
import functools
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxdp.arrays import PyTree, is_traced
from jaxdp.models.digest import digest_of


class Inputs(NamedTuple):
    """The arrays that a model's functions read, which are leaves of the model."""

    params: PyTree
    #: By function, the values of a caller's ``jit``, ``vmap`` or ``grad`` that it closes over.
    captured: dict[str, list[jax.Array]]


class Signature(NamedTuple):
    """All that a trace depends on, besides the function."""

    name: str
    #: How many integers come before ``params``.
    indices: int
    #: ``check(returned, dtype)`` gives what the function returned as an array or a tuple of them.
    check: Callable[[Any, np.dtype], Any]
    #: The shapes and types of one member's ``params``.
    types: tuple[jax.ShapeDtypeStruct, ...]
    structure: Any
    dtype: np.dtype


class Snapshot:
    """One trace of a function. Snapshots that compute the same are equal.

    Attributes:
        digest: covers every operation and constant, and is the same in every process.
        portable: False if the function holds more than that, such as a host callback or a
            derivative rule of the user's. The snapshot then equals only itself.
    """

    def __init__(
        self, function: Callable[..., Any], signature: Signature, program: ClosedJaxpr
    ) -> None:
        self.function, self.signature, self._x64 = function, signature, jax.enable_x64.value
        self._program: ClosedJaxpr | None = program
        self.digest, self.portable = digest_of(program)
        self._identity = None if self.portable else uuid.uuid4()

    @property
    def program(self) -> ClosedJaxpr:
        """From the captured values, the integers and the leaves of ``params`` to the results."""
        if self._program is None:
            with jax.enable_x64(self._x64):
                again = snapshot(self.function, self.signature).snapshot
            if again.digest != self.digest:
                raise ValueError(
                    f"{self.signature.name} no longer computes what it did when this unpickled "
                    "model was built: its code, a variable that it reads or the version of JAX "
                    "differs. Build the model again, and pass what varies through params"
                )
            self._program = again.program
        return self._program

    def __call__(self, *arguments: Any) -> Any:
        """The results for a state, perhaps an action, and `Inputs`, in the types first traced."""
        *indices, (params, captured) = arguments
        program = self.program
        given = *captured.get(self.signature.name, ()), *indices, *jax.tree.leaves(params)
        with jax.enable_x64(self._x64 or jax.enable_x64.value):
            # Narrowing undoes a solver's widening exactly.
            typed = [jnp.asarray(x, t.dtype) for x, t in zip(given, program.in_avals, strict=True)]
        with jax.enable_x64(self._x64):
            results = jax.core.eval_jaxpr(program.jaxpr, program.consts, *typed)
        return results[0] if len(results) == 1 else results

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Snapshot):
            return NotImplemented
        return (self.digest, self._identity) == (other.digest, other._identity)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Snapshot({self.digest})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        # A trace cannot be pickled. It is made again on first use rather than on loading, where
        # an error would hang a pool of workers.
        identity = None if self.portable else uuid.uuid4()
        return {**self.__dict__, "_program": None, "_identity": identity}


@dataclasses.dataclass(frozen=True)
class Closure:
    """A snapshot with the values that it captured, which can stand in for the user's function."""

    snapshot: Snapshot
    captured: list[jax.Array]

    def __call__(self, *arguments: Any) -> Any:
        return self.snapshot.function(*arguments)


def snapshot(function: Callable[..., Any], signature: Signature) -> Closure:
    """``function`` traced for this signature, unless it already has been."""
    if isinstance(function, Closure):
        if function.snapshot.signature == signature:
            return function
        function = function.snapshot.function
    program = _in_model_precision(function, signature)
    held = list(zip(program.jaxpr.constvars, program.consts, strict=True))
    traced = [(variable, value) for variable, value in held if is_traced(value)]
    fixed = [(variable, value) for variable, value in held if not is_traced(value)]
    opened = Jaxpr(
        [variable for variable, _ in fixed],
        [*(variable for variable, _ in traced), *program.jaxpr.invars],
        program.jaxpr.outvars,
        program.jaxpr.eqns,
        program.jaxpr.effects,
        program.jaxpr.debug_info._replace(arg_names=None),
    )
    program = _private(ClosedJaxpr(opened, [value for _, value in fixed]))
    # An eager `grad` may hold a Python number, which this makes an array.
    captured = [value.astype(value.dtype) for _, value in traced]
    return Closure(Snapshot(function, signature, program), captured)


def equations(program: Jaxpr) -> Iterator[JaxprEqn]:
    """All operations, those of nested programs included."""
    for equation in program.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def _in_model_precision(function: Callable[..., Any], signature: Signature) -> ClosedJaxpr:
    """JAX divides int32 in float32, so a float64 function that does so is given int64.

    All others keep int32, which is faster.
    """
    program = _trace(function, signature, wide=False)
    if signature.dtype != np.float64 or not _roundings(program):
        return program
    # It may need int32, as when the other branch of a `lax.cond` returns that.
    with contextlib.suppress(TypeError, ValueError):
        program = min(program, _trace(function, signature, wide=True), key=_roundings)
    # Where it reads float32 data, as under a default `grad`, that precision is the user's choice.
    if _roundings(program) and all(x.dtype != np.float32 for x in program.consts):
        warnings.warn(
            f"{signature.name} turns integers or booleans into float32, so this float64 model has "
            "only about 7 correct digits. JAX does that when it divides an int32 array or takes "
            "its root or logarithm; convert the array with .astype(float) first",
            stacklevel=5,
        )
    return program


def _roundings(program: ClosedJaxpr) -> int:
    """How often integers or booleans become float32."""
    return sum(
        equation.primitive.name == "convert_element_type"
        and equation.params["new_dtype"] == np.float32
        and getattr(equation.invars[0].aval, "dtype").kind in "biu"  # noqa: B009
        for equation in equations(program.jaxpr)
    )


def _trace(function: Callable[..., Any], signature: Signature, wide: bool) -> ClosedJaxpr:
    @functools.wraps(function, updated=())  # a new object, as JAX remembers its trace of each
    def checked(*arguments: Any) -> Any:
        if wide:
            arguments = jax.tree.map(
                lambda x: x.astype(np.int64) if jnp.issubdtype(x.dtype, np.signedinteger) else x,
                arguments,
            )
        return signature.check(function(*arguments), signature.dtype)

    indices = [jax.ShapeDtypeStruct((), np.int32)] * signature.indices
    try:
        return jax.make_jaxpr(checked)(*indices, signature.structure.unflatten(signature.types))
    except (
        jax.errors.ConcretizationTypeError,
        jax.errors.TracerArrayConversionError,
        jax.errors.TracerIntegerConversionError,
    ) as error:
        raise TypeError(
            f"{signature.name} uses the state, the action or params as a Python or NumPy value, "
            "but it is run once for all states together, on placeholders. Write "
            "jnp.where(condition, a, b) for an `if`, & and | for `and` and `or`, jnp.minimum for "
            "min, and jnp.asarray(table)[state] for a lookup. To write the model in plain Python, "
            "use jaxdp.from_successors"
        ) from error


def _private(value: Any) -> Any:
    """A program, or a part of one, with its own copy of each array that the user could change."""
    # Later versions of JAX have one class for both kinds of program.
    if isinstance(value, Jaxpr) and not getattr(value, "consts", None):
        return _with_private_parts(value)
    if isinstance(value, ClosedJaxpr):
        return ClosedJaxpr(_with_private_parts(value.jaxpr), [*map(_copied, value.consts)])
    if isinstance(value, Literal):
        return Literal(copy.deepcopy(value.val), value.aval)
    if type(value) in (tuple, list):
        return type(value)(map(_private, value))
    return value


def _with_private_parts(program: Jaxpr) -> Jaxpr:
    private = [
        equation.replace(
            invars=_private(equation.invars),
            params={name: _private(value) for name, value in equation.params.items()},
        )
        for equation in program.eqns
    ]
    return program.replace(eqns=private, outvars=_private(program.outvars))


def _copied(constant: Any) -> Any:
    # Only NumPy's types: a random key has none, and cannot be changed either.
    return np.array(constant) if isinstance(constant.dtype, np.dtype) else constant
