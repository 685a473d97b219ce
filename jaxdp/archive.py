"""Versioned ``.npz`` files that are written whole or not at all, and never hold a pickle."""

import contextlib
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

FORMAT_VERSION = 1
_KIND, _VERSION = "jaxdp_kind", "jaxdp_version"

PathLike = str | os.PathLike[str]


def destination(path: PathLike) -> Path:
    """The regular file that writing to ``path`` makes or replaces, through any link."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no directory {target.parent}")
    return target


def write(path: PathLike, kind: str, arrays: Mapping[str, Any]) -> None:
    """Replace the file at ``path``, whose name is used as given. A failure leaves the old one."""
    target = destination(path)
    entries = {**arrays, _KIND: kind, _VERSION: FORMAT_VERSION}
    # np.savez would mistake entries named "file" or "allow_pickle" for its own arguments.
    with replacing(target) as file:
        with zipfile.ZipFile(file, "w") as archive:
            for name, value in entries.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, np.asarray(value), allow_pickle=False)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(target: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """A new file that takes the place of ``target`` once it is whole; by default in its mode."""
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.partial")
    try:
        with open(partial, "xb") as file:
            if mode is not None:
                partial.chmod(mode)
            elif target.exists():
                shutil.copymode(target, partial)
            yield file
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: PathLike, kind: str) -> dict[str, np.ndarray]:
    """The arrays of a file of this kind; ``ValueError`` for any other file."""
    return read_any(path, (kind,))[1]


def read_any(path: PathLike, kinds: tuple[str, ...]) -> tuple[str, dict[str, np.ndarray]]:
    """The kind and the arrays of a file of one of these kinds."""
    with open(path, "rb") as file:
        start = file.read(2)
        if not b"PK".startswith(start):
            raise ValueError(f"{path} is not a jaxdp file: it is not an .npz archive")
        try:
            with zipfile.ZipFile(file) as archive:
                kind = _checked_kind(path, archive, kinds)
                names = [name.removesuffix(".npy") for name in archive.namelist()]
                own = [name for name in names if name not in (_KIND, _VERSION)]
                return kind, {name: _entry(archive, name) for name in own}
        except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
            raise ValueError(f"{path} is truncated or damaged ({error})") from None


def _checked_kind(path: PathLike, archive: zipfile.ZipFile, kinds: tuple[str, ...]) -> str:
    if not {f"{_KIND}.npy", f"{_VERSION}.npy"} <= set(archive.namelist()):
        raise ValueError(f"{path} is not a jaxdp file: it has no {_KIND} and {_VERSION} entries")
    version, kind = _entry(archive, _VERSION).tolist(), str(_entry(archive, _KIND))
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, but this jaxdp reads version {FORMAT_VERSION}; "
            "a newer jaxdp wrote it, so upgrade"
        )
    if kind not in kinds:
        raise ValueError(f"{path} holds a {kind}, not a {' or '.join(kinds)}")
    return kind


def _entry(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    try:
        with archive.open(f"{name}.npy") as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            # The checksum is compared only when the last byte has been read.
            if member.read(1):
                raise ValueError("it is longer than its header says")
            return array
    except MemoryError:
        raise
    except Exception as error:  # a damaged header fails in zipfile, zlib, tokenize or NumPy
        raise zipfile.BadZipFile(f"entry {name}: {error}") from None
