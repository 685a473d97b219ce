"""A digest of what a traced program computes, which is the same in every process."""

import enum
import functools
import hashlib
import os
import re
import sys
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.dtype, enum.Enum)
_MESHES = (jax.sharding.Mesh, jax.sharding.AbstractMesh)


def digest_of(program: ClosedJaxpr) -> tuple[str, bool]:
    """The digest, and whether it covers everything: it cannot cover Python that runs later."""
    reader = _Reader()
    reader.value(program)
    return reader.hash.hexdigest(), reader.complete


class _Reader:
    """JAX's printed form would not do, as it leaves out constants and some parameters."""

    def __init__(self) -> None:
        self.hash, self.complete, self._in_rule = hashlib.sha256(), True, False
        self._encoded = functools.cache(lambda *parts: repr(parts).encode())

    def text(self, *parts: object) -> None:
        self.hash.update(repr(parts).encode())

    def recurring(self, *parts: object) -> None:
        """`text` for types and contexts, which are few, and slow to print."""
        self.hash.update(self._encoded(*parts))

    def value(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, Jaxpr | ClosedJaxpr):
            self.value(list(getattr(value, "consts", ())))
            opened: Any = getattr(value, "jaxpr", value)
            self.program(opened)
        elif isinstance(value, _PLAIN + _MESHES):
            self.text(value)
        elif isinstance(value, jax.core.Tracer):
            self.complete = False
        elif hasattr(value, "__array__"):
            self.array(value)
        elif kind.__name__ == "PRNGImpl":
            self.text(value.name, value.tag)
        elif isinstance(value, tuple | list):
            self.text(kind.__name__, len(value))
            for item in value:
                self.value(item)
        elif isinstance(value, dict):
            self.value(sorted(value.items()))
        elif isinstance(value, set | frozenset):
            self.value(sorted(value, key=repr))
        elif kind.__module__.startswith("jax._src.numpy.") and hasattr(value, "params"):
            self.value((kind.__name__, value.params))  # an operation such as `searchsorted`
        else:
            shown, addresses = re.subn(r" at 0x\w+", "", repr(value))
            self.text(shown)
            from_jax = kind.__module__.partition(".")[0] in ("jax", "jaxlib")
            self.complete &= from_jax and not addresses and not callable(value)

    def array(self, array: Any) -> None:
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        array = np.asarray(array)
        self.text(array.dtype, array.shape)
        self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def program(self, program: Jaxpr) -> None:
        numbers: dict[Any, int] = {}

        def atoms(atoms: Any) -> None:
            self.text(len(atoms))
            for atom in atoms:
                if isinstance(atom, Literal):
                    self.recurring(atom.aval)
                    self.value(atom.val)
                elif atom in numbers:
                    self.text(numbers[atom])
                else:
                    numbers[atom] = len(numbers)
                    self.recurring(atom.aval)

        self.complete &= not program.effects
        self.text(len(program.eqns))
        atoms([*program.constvars, *program.invars])
        for equation in program.eqns:
            self.operation(equation)
            atoms(equation.invars)
            atoms(equation.outvars)
        atoms(program.outvars)

    def operation(self, equation: JaxprEqn) -> None:
        name, params = equation.primitive.name, dict(equation.params)
        self.complete &= name != "ffi_call" and equation.primitive in _primitives(len(sys.modules))
        self.recurring(name, equation.ctx)
        if name == "jit":
            del params["name"]
        if name == "custom_jvp_call":
            self.derivative(equation, params.pop("jvp_jaxpr_fun"))
        if name == "custom_vjp_call":  # its rules are Python, which says nothing of the values
            self.complete, params = False, {"call_jaxpr": params["call_jaxpr"]}
        self.value(params)

    def derivative(self, equation: JaxprEqn, rule: Any) -> None:
        """JAX's own rules are read one level deep, since most call their function again."""
        sources = rule.debug_info, equation.params["call_jaxpr"].jaxpr.debug_info
        if not all((source.func_filename or "").startswith(_JAX_FOLDER) for source in sources):
            self.complete = False
        elif not self._in_rule:
            inputs = len(equation.invars) - equation.params["num_consts"]
            self._in_rule = True
            try:
                self.value(rule.call_wrapped(*[False] * inputs))
            except (TypeError, ValueError, NotImplementedError):  # it has no such derivative
                self.complete = False
            self._in_rule = False


@functools.lru_cache(1)
def _primitives(modules_loaded: int) -> frozenset[Primitive]:
    """JAX's own operations. The name of anybody else's does not settle what it does."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    values = (value for module in modules for name, value in vars(module).items() if "_p" in name)
    return frozenset(value for value in values if isinstance(value, Primitive))
