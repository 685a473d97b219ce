"""Models of the Storm model checker, and the files that its parsers read."""

import collections
import numbers
import os
import tempfile
import textwrap
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxdp.archive import PathLike
from jaxdp.arrays import ArrayLike
from jaxdp.interop.umb import Exported
from jaxdp.models import SparseMDP
from jaxdp.models.labels import Labels
from jaxdp.transitions.listing import Listing

Constants = str | Mapping[str, bool | int | float]

_STRAYED = "out_of_bounds"
_PRISM = ".prism", ".nm", ".pm"
SUFFIXES = *_PRISM, ".jani", ".drn", ".tra", ".umb"
# The files that may lie beside a .tra file, by the keyword of Storm's parser.
_COMPANIONS = {
    "state_rewards": (".state.rew", ".srew"),
    "transition_rewards": (".trans.rew", ".trew"),
    "choice_labeling": (".chlab",),
}


def from_storm(
    model: PathLike | Any,
    discount: ArrayLike = 1.0,
    *,
    constants: Constants | None = None,
    rewards: str | float | None = None,
    formulas: Iterable[str] = (),
    names: bool = False,
    minimize: bool = False,
    normalize: bool = False,
    episodic: bool = False,
) -> SparseMDP:
    """An MDP or Markov chain from stormpy, or from a file that stormpy reads.

    States keep Storm's numbers, and action a is a state's choice number a. ``labels.masks`` holds a
    mask ``[S]`` for each of Storm's labels, among them "init" for the initial states.

    Args:
        model: a sparse stormpy model, or the path of a PRISM (.prism, .nm, .pm), JANI (.jani), DRN
            (.drn), UMB (.umb) or explicit (.tra, beside its .lab) file.
        discount: ``[...]``.
        constants: for those that a PRISM or JANI file leaves open: "N=3,p=0.5", or a dictionary.
        rewards: the name of a reward model, or a number that every step pays. By default it is
            the only reward model, or 0 if there is none. Rewards of states, choices and
            transitions add up.
        formulas: further sets of states for ``labels.masks``, each under its own text, in PRISM's
            syntax: ``'"done" & x > 2'``. A JANI property's name stands for the goal that it has.
        names: label states by the values of their variables, and actions by their names. That
            takes longer, and numbers the actions by name.
        minimize: the rewards are costs.
        normalize: divide the probabilities of each choice by their sum.
        episodic: probability that a choice lacks ends the episode.

    Returns:
        A sparse model, in which the choices that a state lacks are infeasible.

    Examples:
        >>> from pathlib import Path
        >>> walk = "mdp const int N; module m x : [0..N]; [] x<N -> (x'=x+1); endmodule"
        >>> _ = Path("walk.prism").write_text(walk)
        >>> from_storm("walk.prism", constants="N=2", formulas=["x=N"]).labels.masks["x=N"].tolist()
        [False, False, True]
    """
    try:
        import stormpy
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "reading Storm's models needs stormpy; install it with pip install 'stormpy>=2'"
        ) from error

    texts = [formulas] if isinstance(formulas, str) else list(formulas)
    source = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    try:
        built, wanted = _build(model if source is None else Path(source), constants, texts, names)
        arrays = _export(built)
        masks = arrays.masks()
        masks |= {text: _satisfying(built, text, formula) for text, formula in wanted.items()}
    except (RuntimeError, stormpy.exceptions.StormError) as error:
        raise ValueError(f"Storm cannot read {source or 'the model'}: {_cause(error)}") from error

    size = arrays.num_states
    owners = np.repeat(np.arange(size), arrays.choices)
    states: Iterable[Hashable] = _valuations(built) if names else range(size)
    actions, taken = _named_actions(owners, *arrays.actions()) if names else _numbered(owners)
    pairs = owners * len(actions) + taken
    paid = _rewards(arrays, list(built.reward_models), rewards)
    entries = arrays.successors, arrays.probabilities
    listing = Listing((size, len(actions)), pairs, arrays.branches, *entries)
    if names:
        listing, paid = Listing.of_entries(listing.shape, *listing.entries()), paid[pairs.argsort()]
    options: dict[str, Any] = {"minimize": minimize, "normalize": normalize, "episodic": episodic}
    mdp = SparseMDP.from_listing(listing, paid, discount, by_row=True, **options)
    return mdp.with_labels(Labels(states, actions, masks))


def _build(
    source: Any, constants: Constants | None, texts: list[str], names: bool
) -> tuple[Any, dict[str, Any]]:
    """Storm's sparse model, and the formula of each text that is not simply one of its labels."""

    if isinstance(source, Path):
        source.open("rb").close()  # for the usual errors, which Storm does not tell apart
        if source.suffix.lower() in (*_PRISM, ".jani"):
            return _build_program(source, constants, texts, names)
    if constants:
        raise ValueError("only PRISM and JANI files have constants to set")
    if isinstance(source, Path):
        source = _read_states(source, names)
    if not getattr(source, "is_sparse_model", False):
        raise TypeError(
            "expected a path or a sparse stormpy model, such as stormpy.build_model returns, "
            f"not {type(source).__name__}"
        )
    _check_type(source)
    known = source.labeling.get_labels()
    return source, {text: _parse(text, None, known) for text in texts if text not in known}


def _build_program(
    path: Path, constants: Constants | None, texts: list[str], names: bool
) -> tuple[Any, dict[str, Any]]:
    import stormpy

    if path.suffix.lower() == ".jani":
        program, properties = stormpy.parse_jani_model(path)
        flags = (x for x in program.global_variables if x.is_transient)
        known = [x.name for x in flags if x.expression_variable.has_boolean_type()]
    else:
        program, properties = stormpy.parse_prism_program(path, simplify=False), []
        known = [label.name for label in program.labels]
    _check_type(program)
    known += ["init", "deadlock"]
    stated = {x.get_name(): x for x in properties}
    texts = [text for text in dict.fromkeys(texts) if text not in known]
    asked = [stated.get(text) or _parse(text, program, [*known, *stated]) for text in texts]
    if isinstance(constants, Mapping):
        constants = {name: np.asarray(value).item() for name, value in constants.items()}
    program, asked = stormpy.instantiate_constants(program, constants or "", asked)
    if missing := [constant.name for constant in program.constants if not constant.defined]:
        example = ",".join(f"{name}=..." for name in missing)
        raise ValueError(f"{path} leaves constants open; set them with constants={example!r}")
    formulas = [
        _goal(text, x) if text in stated else x.get_raw_formula()
        for text, x in zip(texts, asked, strict=True)
    ]
    # Given just one formula, Storm would not explore beyond the states that satisfy it.
    options = stormpy.BuilderOptions(2 * formulas)
    options.set_build_all_labels()
    options.set_build_all_reward_models()
    options.set_build_state_valuations(names)
    options.set_build_choice_labels(names)
    # Otherwise a variable that leaves its range wraps round. Storm's exploration checks would say
    # so too, but they also refuse probabilities that miss 1 only by rounding.
    options.set_add_out_of_bounds_state()
    model = stormpy.build_model(program, options=options)
    strayed = model.labeling.contains_label(_STRAYED) and _STRAYED not in known
    if strayed and any(True for _ in model.labeling.get_states(_STRAYED)):
        raise ValueError(
            f"in {path}, an update takes a variable out of its range; guard it, or widen the range"
        )
    return model, dict(zip(texts, formulas, strict=True))


def _read_states(path: Path, names: bool) -> Any:
    """The model in a file that lists its states one by one."""
    import stormpy

    match path.suffix.lower():
        case ".drn":
            options = stormpy.io.DirectEncodingParserOptions()
            options.build_choice_labeling = names
            return stormpy.build_model_from_drn(path, options=options)
        case ".umb":
            return stormpy.build_model_from_umb(path)
        case ".tra":
            if not (labels := path.with_suffix(".lab")).exists():
                raise FileNotFoundError(f"{path} needs its labels beside it, in {labels}")
            found = {
                role: file
                for role, suffixes in _COMPANIONS.items()
                for file in map(path.with_suffix, reversed(suffixes))
                if file.exists()
            }
            return stormpy.build_model_from_explicit(path, labels, **found)
    raise ValueError(f"the name of {path} must end in one of {', '.join(SUFFIXES)}")


def _check_type(model: Any) -> None:
    try:
        kind = model.model_type.name
    except ValueError:  # stormpy has no name for games
        kind = "unknown"
    if kind not in ("MDP", "DTMC"):
        raise ValueError(f"the model's type is {kind}, but only MDP and DTMC can be read")


def _parse(text: str, program: Any, known: Iterable[str]) -> Any:
    import stormpy

    try:
        return stormpy.parse_property(text, program)
    except (RuntimeError, stormpy.exceptions.StormError) as error:
        raise ValueError(
            f"{text!r} is neither a label of the model ({', '.join(sorted(known))}) nor a formula "
            f"that Storm can read: {_cause(error)}"
        ) from error


def _goal(name: str, stated: Any) -> Any:
    """The set of states that a property asks to reach."""
    path = getattr(formula := stated.get_raw_formula(), "subformula", formula)
    if not path.is_eventually_formula:
        raise ValueError(f"the property {name!r} is {formula}, not simply about reaching a goal")
    return path.subformula


def _satisfying(model: Any, text: str, formula: Any) -> np.ndarray:
    import stormpy

    result = stormpy.model_checking(model, formula)
    if not hasattr(result, "get_truth_values_vector"):
        raise ValueError(f"{text!r} asks for a number, but must describe a set of states")
    mask = np.zeros(model.nr_states, bool)
    mask[np.fromiter(result.get_truth_values_vector(), np.int64)] = True
    return mask


def _export(model: Any) -> Exported:
    """stormpy hands out a matrix one entry at a time, but writes it to a file in one piece."""
    import stormpy

    if model.supports_parameters or model.supports_uncertainty:
        raise ValueError("the model has parameters or intervals, but needs plain probabilities")
    options = stormpy.io.UmbExportOptions()
    options.compression = stormpy.io.CompressionMode.NO_COMPRESSION
    options.value_type = stormpy.io.UmbExportValueType.DOUBLE
    options.allow_choice_origins_as_actions = False
    with tempfile.TemporaryDirectory() as folder:
        stormpy.io.export_to_umb(model, path := Path(folder, "model.umb"), options=options)
        return Exported(path)


def _rewards(arrays: Exported, known: list[str], wanted: str | float | None) -> np.ndarray:
    if wanted is None and len(known) < 2:
        wanted = known[0] if known else 0
    if isinstance(wanted, numbers.Real):
        return np.full(len(arrays.branches), float(wanted))
    if not isinstance(wanted, str) or wanted not in known:
        listed = " and ".join(map(repr, sorted(known)))
        raise ValueError(
            f"the model has {f'the reward models {listed}' if known else 'no reward model'}"
            f"{'' if wanted is None else f', not {wanted!r}'}; choose with rewards=..., which "
            "takes a name, or a number that every step pays"
        )
    return arrays.rewards(wanted)


def _numbered(groups: np.ndarray) -> tuple[list[Hashable], np.ndarray]:
    """Counts from 0 within each run of equal numbers, and the counts that occur."""
    firsts = np.flatnonzero(np.diff(groups, prepend=-1))
    ranks = np.arange(len(groups)) - np.repeat(firsts, np.diff(firsts, append=len(groups)))
    return list(range(ranks.max() + 1)), ranks


def _named_actions(
    owners: np.ndarray, names: list[str], codes: np.ndarray
) -> tuple[list[Hashable], np.ndarray]:
    """A state's second choice with the name "go" is "go#2". Those without one are "#1", "#2"."""
    keys = owners * len(names) + codes
    order = np.argsort(keys, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = _numbered(keys[order])[1]
    distinct, taken = np.unique(ranks * len(names) + codes, return_inverse=True)
    labels = [(names[key % len(names)], key // len(names) + 1) for key in distinct.tolist()]
    return [name if name and nth == 1 else f"{name}#{nth}" for name, nth in labels], taken


def _valuations(model: Any) -> Iterable[Hashable]:
    """Each state as a named tuple of its variables; its number, if the model keeps none."""
    if not model.has_state_valuations():
        return range(model.nr_states)
    valuations = model.state_valuations
    # Real variables are a JANI model's rewards, and no part of its state.
    variables = [x for x in valuations.get_all_variables() if not x.has_rational_type()]
    variables = [x for x in variables if not x.name.endswith("OutOfBoundsBit")]
    variables.sort(key=lambda variable: variable.name)
    fields = [variable.name.lstrip("_") for variable in variables]
    state: Any = collections.namedtuple("State", fields, rename=True)  # type: ignore[misc]
    return map(state._make, zip(*map(valuations.get_values_states, variables), strict=True))


def _cause(error: Exception) -> str:
    return textwrap.shorten(str(error), 400, placeholder=" ...")
