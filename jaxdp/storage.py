"""Models, experience and results as ``.npz`` files. docs/files.md describes the format."""

import importlib
import json
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import numpy as np

from jaxdp import archive
from jaxdp.analysis.constrained import ConstrainedSolution
from jaxdp.arrays import is_traced
from jaxdp.learning import EstimatedMDP, Experience
from jaxdp.models import MDP, DenseMDP, SparseMDP, TableMDP
from jaxdp.models.labels import Labels
from jaxdp.models.rates import RateMDP
from jaxdp.solution import Solution
from jaxdp.solvers.robust import RobustSolution
from jaxdp.sweeps import CHECKPOINT_KINDS, SweepResult, results_so_far

Entries = dict[str, Any]

_OPTIONS = "episodic", "reward_per", "minimize"
_WORST = "worst_case_"


def save(path: archive.PathLike, item: object) -> None:
    """Write a model of tables or rates, a solution, an `Experience` or a `SweepResult`.

    Dtypes and labels are kept. The path is used as given, with no suffix added. A failed write
    leaves the old file whole.

    Args:
        path: the file.
        item: what to write.

    Examples:
        >>> save("forest.npz", jaxdp.problems.forest())
        >>> load("forest.npz").num_states
        3
    """
    if isinstance(path, MDP | Experience | Solution | SweepResult):
        raise TypeError("the path comes first: save(path, item)")
    if is_traced(item):
        raise ValueError("traced values cannot be saved; call save outside jit, vmap and grad")
    archive.write(path, *_pack(item))


def _pack(item: object) -> tuple[str, Entries]:
    for kind, (cls, pack, _) in _KINDS.items():
        if isinstance(item, cls) and not isinstance(item, EstimatedMDP):
            return kind, pack(item)
    hint = "; store this model's tables with .to_sparse()" if hasattr(item, "to_sparse") else ""
    raise TypeError(f"save takes one of {', '.join(_KINDS)}, not {type(item).__name__}{hint}")


def load(path: archive.PathLike) -> Any:
    """What `save` wrote, or the results so far in a sweep's checkpoint.

    A truncated, damaged, foreign or newer file raises ``ValueError``.

    Args:
        path: the file.

    Returns:
        The model, `Experience`, `Solution` or `SweepResult`.

    Examples:
        >>> save("forest.npz", jaxdp.problems.forest())
        >>> load("forest.npz").num_states
        3
    """
    kind, entries = archive.read_any(path, (*_KINDS, *CHECKPOINT_KINDS))
    try:
        if kind in CHECKPOINT_KINDS:
            return results_so_far(kind, entries)
        return _KINDS[kind][2](entries)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} does not hold a valid {kind}: {cause}") from None


def _pack_model(model: TableMDP | RateMDP) -> Entries:
    return _with_labels(model.contents(), model.labels)


def _unpack_model(build: Callable[[Entries], MDP], entries: Entries) -> MDP:
    labels = _pop_labels(entries)
    options = {name: entries[name].item() for name in _OPTIONS if name in entries}
    return build(entries | options).with_labels(labels)


def _pack_solution(solution: Solution | ConstrainedSolution) -> Entries:
    return _with_labels(vars(solution) | {"labels": None}, solution.labels)


def _unpack_solution(cls: Callable[..., Any], entries: Entries) -> Any:
    labels = _pop_labels(entries)
    return cls(**entries, labels=labels)


def _pack_robust(solution: RobustSolution) -> Entries:
    entries = _pack_solution(solution.replace(worst_case=None))
    if solution.worst_case is None:
        return entries
    kind, model = _pack(solution.worst_case)
    return entries | {_WORST + name: x for name, x in (model | {"kind": kind}).items()}


def _unpack_robust(entries: Entries) -> RobustSolution:
    model = {x.removeprefix(_WORST): entries.pop(x) for x in [*entries] if x.startswith(_WORST)}
    worst_case = _KINDS[str(model.pop("kind"))][2](model) if model else None
    return _unpack_solution(RobustSolution, entries | {"worst_case": worst_case})


def _pack_experience(experience: Experience) -> Entries:
    return _with_labels(experience.to_arrays(), experience.labels)


def _unpack_experience(entries: Entries) -> Experience:
    return Experience.from_arrays(entries, _pop_labels(entries))


def _with_labels(fields: Entries, labels: Labels | None) -> Entries:
    """The fields that are not None, and the labels."""
    entries = {name: value for name, value in fields.items() if value is not None}
    if labels:
        entries.update(state_labels=_to_json(labels.states), action_labels=_to_json(labels.actions))
    if labels and labels.masks:
        entries.update(mask_names=_to_json(labels.masks), masks=[*labels.masks.values()])
    return entries


def _pop_labels(entries: Entries) -> Labels | None:
    if "state_labels" not in entries:
        return None
    states, actions = (_from_json(entries.pop(f"{axis}_labels")) for axis in ("state", "action"))
    names: list[Any] = _from_json(entries.pop("mask_names")) if "masks" in entries else []
    return Labels(states, actions, dict(zip(names, entries.pop("masks", ()), strict=True)))


_KINDS: dict[str, tuple[type, Callable[[Any], Entries], Callable[[Entries], Any]]] = {
    "DenseMDP": (DenseMDP, _pack_model, partial(_unpack_model, lambda given: DenseMDP(**given))),
    "SparseMDP": (TableMDP, _pack_model, partial(_unpack_model, SparseMDP.from_contents)),
    "RateMDP": (RateMDP, _pack_model, partial(_unpack_model, RateMDP.from_contents)),
    "Experience": (Experience, _pack_experience, _unpack_experience),
    "ConstrainedSolution": (
        ConstrainedSolution,
        _pack_solution,
        partial(_unpack_solution, ConstrainedSolution),
    ),
    "RobustSolution": (RobustSolution, _pack_robust, _unpack_robust),
    "Solution": (Solution, _pack_solution, partial(_unpack_solution, Solution)),
    "SweepResult": (SweepResult, SweepResult.to_arrays, SweepResult.from_arrays),
}


def _to_json(labels: Iterable[Hashable]) -> bytes:
    return json.dumps(list(labels), default=_encode).encode()


def _from_json(text: np.ndarray) -> list[Hashable]:
    return list(map(_decode, json.loads(text.item())))


# Labels that JSON lacks are stored as {type name: the arguments that rebuild it}.
_ARGUMENTS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "builtins.bytes": lambda x: (tuple(x),),
    "builtins.frozenset": lambda x: (tuple(x),),
    "decimal.Decimal": lambda x: (str(x),),
    "datetime.date": lambda x: (x.isoformat(),),
    "datetime.time": lambda x: (x.isoformat(),),
    "datetime.datetime": lambda x: (x.isoformat(),),
    "datetime.timedelta": lambda x: (x.days, x.seconds, x.microseconds),
    "pandas.Timestamp": lambda x: (x.isoformat(),),
    "pandas.Timedelta": lambda x: (x.isoformat(),),
    "pandas.Period": lambda x: (str(x), x.freqstr),
    "pandas.Interval": lambda x: (x.left, x.right, x.closed),
}


def _encode(label: Any) -> Any:
    """What stands in JSON for a label that it lacks."""
    if isinstance(label, np.integer | np.floating | np.bool_):
        return label.item()
    name = f"{type(label).__module__.partition('.')[0]}.{type(label).__name__}"
    if name not in _ARGUMENTS:
        raise TypeError(
            f"the label {label!r} cannot be saved without pickling; use text, numbers, dates or "
            "tuples of them"
        )
    return {name: _ARGUMENTS[name](label)}


def _decode(label: Any) -> Any:
    if isinstance(label, list):
        return tuple(map(_decode, label))
    if not isinstance(label, dict):
        return label
    ((name, arguments),) = label.items()
    if name not in _ARGUMENTS:
        raise ValueError(f"it has a label of the unknown type {name}")
    module, _, attribute = name.partition(".")
    cls = getattr(importlib.import_module(module), attribute)
    parse = module == "datetime" and hasattr(cls, "fromisoformat")
    return (cls.fromisoformat if parse else cls)(*_decode(arguments))
