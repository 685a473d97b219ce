"""The Unified Markov Binary format (UMB): a tar archive of flat arrays, which Storm reads."""

import io
import json
import tarfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdp import archive
from jaxdp.analysis.arguments import read_start
from jaxdp.arrays import ArrayLike, is_traced
from jaxdp.models import MDP
from jaxdp.models.labels import Start, checked_masks
from jaxdp.solvers.arguments import model
from jaxdp.transitions.listing import Listing, entries_of

_DOUBLE, _BOOL = {"type": "double", "size": 64}, {"type": "bool", "size": 1}


def to_umb(
    mdp: MDP,
    path: archive.PathLike,
    *,
    start: Start | None = None,
    masks: Mapping[str, ArrayLike] | None = None,
) -> None:
    """Write one model as a UMB file, so that Storm can check it. This does not need stormpy.

    States keep their numbers, and a state's choices are its allowed actions in order. The one
    reward model holds each action's expected reward, or its cost if the model minimises. A
    terminal state loops, pays 0 and has the label "terminal". If rows of an episodic model lack
    probability, that leads to one more such state at the end. The discount is not written, because
    for Storm it is part of the query.

    Args:
        mdp: a model without batch axes.
        path: the file, which is replaced only once the new one is whole.
        start: the initial state, by number or label. By default, the model's mask "init" if it
            came from `from_storm`, and otherwise state 0.
        masks: ``{name: [S]}``, sets of states that queries can name, beside the model's own.

    Examples:
        >>> to_umb(jaxdp.problems.forest(), "forest.umb", masks={"old": [False, False, True]})
    """
    if model(mdp).batch_shape:
        raise ValueError(
            f"a UMB file holds one model, not a batch of shape {mdp.batch_shape}; "
            "choose a member with mdp[index]"
        )
    mdp.require_one_discount("to_umb")
    if is_traced(mdp):
        raise ValueError("a traced model cannot be written; call to_umb outside jit, vmap and grad")
    sets = _sets(mdp, start, masks or {})
    rows, rewards, terminal = _choices(mdp)
    size = len(terminal)
    if terminal.any():
        sets.setdefault("terminal", terminal)
    bits = {name: _bits(mask, size) for name, mask in sets.items()}
    files = {
        "state-to-choices": _offsets(np.bincount(rows.pairs // mdp.num_actions)),
        "state-is-initial": bits.pop("init"),
        "choice-to-branches": _offsets(rows.lengths),
        "branch-to-target": rows.successors.astype("<u8"),
        "branch-to-probability": rows.probabilities.astype("<f8"),
        "annotations/rewards/reward/choices/values": rewards.astype("<f8"),
    }
    # A user's name is only an alias, so that it never becomes a path in the archive.
    annotations = {"rewards": {"reward": _annotation("reward", "choices", _DOUBLE)}}
    for number, (name, packed) in enumerate(bits.items()):
        annotations.setdefault("aps", {})[f"ap{number}"] = _annotation(name, "states", _BOOL)
        files[f"annotations/aps/ap{number}/states/values"] = packed
    index = {
        "format-version": 1,
        "format-revision": 0,
        "file-data": {"tool": "jaxdp"},
        "transition-system": {
            "time": "discrete",
            "#players": 1,
            "#states": size,
            "#initial-states": int(sets["init"].sum()),
            "#choices": len(rows.pairs),
            "#branches": len(rows.successors),
            "#choice-actions": 0,
            "#branch-actions": 0,
            "#observations": 0,
            "branch-probability-type": _DOUBLE,
        },
        "annotations": annotations,
    }
    with (
        archive.replacing(archive.destination(path)) as file,
        tarfile.open(fileobj=file, mode="w") as tar,
    ):
        _add(tar, "index.json", json.dumps(index).encode())
        for name, array in files.items():
            _add(tar, f"{name}.bin", array.tobytes())


def _sets(mdp: MDP, start: Start | None, masks: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    sets = {**(mdp.labels.masks if mdp.labels else {}), **checked_masks(masks, mdp.num_states)}
    if start is not None or "init" not in sets:
        first = np.asarray(0 if start is None else read_start(mdp, start))
        if first.dtype.kind == "f":
            raise ValueError("start must be a state, because a UMB file holds no distribution")
        sets["init"] = np.isin(np.arange(mdp.num_states), first)
    return sets


def _choices(mdp: MDP) -> tuple[Listing, np.ndarray, np.ndarray]:
    """The allowed rows, each summing to 1; what they pay; and the mask of the terminal states."""
    import scipy.sparse

    table, size, width = mdp.to_sparse(), mdp.num_states, mdp.num_actions
    block = table.process().stored
    assert block is not None
    terminal = np.zeros(size, bool) if block.terminal is None else np.asarray(block.terminal)
    places, paid = block.pairs.flat_places(), np.asarray(block.rewards, float).ravel()
    allowed = (paid != -np.inf) & ~terminal[places // width]
    places, paid = places[allowed].astype(np.int64), table.signed(paid[allowed])

    listing = entries_of(table.transition_storage)
    pairs, successors, chances, _ = listing.entries()
    used = np.isin(pairs, places)
    parts = [(pairs[used], successors[used], chances[used].astype(float))]
    leaks = np.zeros(len(places), bool)
    if block.leaks is not None:
        leaks = np.broadcast_to(block.leaks, block.pairs.shape).ravel()[allowed]
    if leaks.any():
        mass = np.bincount(np.searchsorted(places, parts[0][0]), parts[0][2], len(places))
        parts.append((places[leaks], np.full(leaks.sum(), size), 1 - mass[leaks]))
        terminal = np.append(terminal, True)
    over = np.flatnonzero(terminal)
    parts.append((over * width, over, np.ones(len(over))))
    pairs, successors, chances = map(np.concatenate, zip(*parts, strict=True))

    choices, rows = np.unique(pairs, return_inverse=True)
    # Storm wants each row's successors once and in order, and float32 rows to sum to 1 in float64.
    chances = chances / np.bincount(rows, chances)[rows] if mdp.dtype == np.float32 else chances
    matrix = scipy.sparse.csr_array((chances, (rows, successors)), (len(choices), len(terminal)))
    matrix.sum_duplicates()
    rewards = np.zeros(len(choices))
    rewards[np.searchsorted(choices, places)] = paid
    shape = len(terminal), width
    merged = Listing(shape, choices, np.diff(matrix.indptr), matrix.indices, matrix.data)
    return merged, rewards, terminal


def _annotation(name: str, entities: str, kind: dict[str, Any]) -> dict[str, Any]:
    return {"alias": name, "applies-to": [entities], "type": kind}


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.pad(np.cumsum(lengths), (1, 0)).astype("<u8")


def _bits(mask: np.ndarray, size: int) -> np.ndarray:
    """``size`` bits, in whole words of 64."""
    return np.packbits(np.pad(mask, (0, size + -size % 64 - len(mask))), bitorder="little")


def _add(tar: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    tar.addfile(member, io.BytesIO(content))


class Exported:
    """The arrays of a UMB archive that Storm has just written, uncompressed and in float64."""

    def __init__(self, path: archive.PathLike) -> None:
        with tarfile.open(path, "r:") as tar:
            self._files = {x.name: file.read() for x in tar if (file := tar.extractfile(x))}
        index = json.loads(self._files["index.json"])
        self._annotations = index.get("annotations") or {}
        system = index["transition-system"]
        self.num_states = system["#states"]
        #: For each state, the number of its choices; for each choice, that of its branches.
        self.choices = self._lengths("state-to-choices", self.num_states)
        self.branches = self._lengths("choice-to-branches", system["#choices"])
        self.successors = self._array("branch-to-target", "<i8")
        self.probabilities = self._array("branch-to-probability", "<f8")

    def _array(self, name: str, dtype: str) -> np.ndarray:
        return np.frombuffer(self._files[f"{name}.bin"], dtype)

    def _lengths(self, name: str, count: int) -> np.ndarray:
        if f"{name}.bin" not in self._files:
            return np.ones(count, np.int64)
        return np.diff(self._array(name, "<i8"))

    def _named(self, kind: str) -> dict[str, str]:
        """The identifier of each name."""
        return {x.get("alias", ""): key for key, x in self._annotations.get(kind, {}).items()}

    def masks(self) -> dict[str, np.ndarray]:
        """``{label: [S]}``."""
        files = {"init": "state-is-initial"}
        for name, key in self._named("aps").items():
            files[name] = f"annotations/aps/{key}/states/values"
        return {
            name: np.unpackbits(self._array(file, "u1"), count=self.num_states, bitorder="little")
            == 1
            for name, file in files.items()
        }

    def rewards(self, name: str) -> np.ndarray:
        """What each choice pays on average, with the reward of its state."""
        key, total = self._named("rewards")[name], np.zeros(len(self.branches))
        for entities in self._annotations["rewards"][key]["applies-to"]:
            paid = self._array(f"annotations/rewards/{key}/{entities}/values", "<f8")
            if entities == "states":
                paid = np.repeat(paid, self.choices)
            elif entities == "branches":
                owners = np.repeat(np.arange(len(total)), self.branches)
                paid = np.bincount(owners, paid * self.probabilities, len(total))
            total += paid
        return total

    def actions(self) -> tuple[list[str], np.ndarray]:
        """The names of the actions, and each choice's place among them. No name is ""."""
        if "actions/choices/strings.bin" not in self._files:
            return [""], np.zeros(len(self.branches), np.int64)
        text = self._files["actions/choices/strings.bin"]
        ends = self._array("actions/choices/string-mapping", "<i8")
        names = [text[ends[at] : ends[at + 1]].decode() for at in range(len(ends) - 1)]
        return names, self._array("actions/choices/values", "<u4").astype(np.int64)
