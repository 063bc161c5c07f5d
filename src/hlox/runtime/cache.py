"""The disk cache of compiled code.

An entry is one file of byte strings under a checksum, written whole and then renamed into place.
It holds machine code, so it is used only if this user owns it and nobody else could have written
it. Whatever goes wrong with the cache costs a recompile and nothing more.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import stat
import struct
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import llvmlite
import ml_dtypes
import numpy as np

from hlox.hlo.integers import ceil_div
from hlox.kernel import jit
from hlox.kernel.target import Target
from hlox.options import is_off

MOST_CONSTANT_BYTES = 32 << 20
"""A program with more constants than this has only its code cached."""

_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.hlox(\w+\.part)?")
_TALLY = "hlox.tally"
"""A file with a byte for each block in use. Appending is atomic, so it needs no lock and no scan."""
_BLOCK = 4096
_DIGEST_BYTES = 32


class Entry(NamedTuple):
    used: float
    nbytes: int
    path: Path


@dataclass(frozen=True)
class Cache:
    """A folder of entries. Past `limit` bytes, those unused for longest go."""

    folder: Path
    limit: int = 1 << 30

    @staticmethod
    def current() -> Cache | None:
        """The cache that `HLOX_CACHE` names, by default the user's; None if it is off."""
        if is_off("HLOX_CACHE"):
            return None
        if setting := os.environ.get("HLOX_CACHE", ""):
            return Cache(Path(os.path.expanduser(setting)))
        base = os.environ.get("XDG_CACHE_HOME", "")
        if not os.path.isabs(base):
            base = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
        return Cache(Path(base, "hlox")) if os.path.isabs(base) else None

    def load(self, key: str) -> list[bytes] | None:
        """What was stored under `key`, if it is there, intact and the user's own."""
        path = self.folder / f"{key}.hlox"
        try:
            with open(path, "rb", opener=_open_plainly) as file:
                status = os.fstat(file.fileno())
                is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
                if not (stat.S_ISREG(status.st_mode) and is_private and status.st_size <= self.limit):
                    return None
                checksum, body = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(key, body):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        sections, at = [], 0
        while at < len(body):
            (length,) = struct.unpack_from("<Q", body, at)
            sections.append(body[at + 8 : at + 8 + length])
            at += 8 + length
        return sections

    def store(self, key: str, sections: Sequence[bytes]) -> None:
        if sum(map(len, sections)) > self.limit // 4:
            return
        body = b"".join(piece for section in sections for piece in (struct.pack("<Q", len(section)), section))
        with contextlib.suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            descriptor, unfinished = tempfile.mkstemp(".part", f"{key}.hlox", self.folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_checksum(key, body))
                    file.write(body)
                os.replace(unfinished, self.folder / f"{key}.hlox")
            finally:
                Path(unfinished).unlink(missing_ok=True)
            if self._tally(_blocks(_DIGEST_BYTES + len(body))) * _BLOCK > self.limit:
                self._evict()

    def entries(self) -> list[Entry]:
        """Every entry, and what interrupted writes have left, the longest unused first."""
        found = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as files:
            for file in files:
                if _ENTRY_NAME.fullmatch(file.name):
                    with contextlib.suppress(FileNotFoundError):
                        status = file.stat(follow_symlinks=False)
                        found.append(Entry(status.st_mtime, status.st_size, Path(file.path)))
        return sorted(found)

    def clear(self) -> int:
        """Deletes every entry, and gives their number."""
        entries = self.entries()
        for entry in entries:
            entry.path.unlink(missing_ok=True)
        (self.folder / _TALLY).unlink(missing_ok=True)
        return len(entries)

    def _tally(self, blocks: int) -> int:
        """Adds to the count of blocks in use, and gives it."""
        with open(self.folder / _TALLY, "ab", buffering=0, opener=_open_plainly) as file:
            file.write(bytes(blocks))
            return file.tell()

    def _evict(self) -> None:
        (self.folder / _TALLY).unlink(missing_ok=True)
        entries = self.entries()
        blocks = sum(_blocks(entry.nbytes) for entry in entries)
        for entry in entries:
            if blocks * _BLOCK <= self.limit * 3 // 4:
                break
            with contextlib.suppress(OSError):
                entry.path.unlink()
            blocks -= _blocks(entry.nbytes)
        self._tally(blocks)


def key(*parts: str | bytes) -> str:
    """A key for whatever this version of hlox makes from `parts`."""
    digest = hashlib.sha256(_own_code())
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


def object_code(text: str, target: Target, *, draft: bool = False) -> bytes:
    """`jit.compile_object`, through the cache."""
    form = "draft" if draft else "object code"
    return _compiled(form, text, target, lambda: jit.compile_object(text, target, draft=draft))


def assembly(text: str, target: Target) -> str:
    """`jit.assembly`, through the cache."""
    return _compiled("assembly", text, target, lambda: jit.assembly(text, target).encode()).decode()


def _compiled(form: str, text: str, target: Target, compile_text: Callable[[], bytes]) -> bytes:
    cache = Cache.current()
    if cache is None:
        return compile_text()
    name = key(form, text, target.triple, target.processor, target.features)
    if sections := cache.load(name):
        return sections[0]
    code = compile_text()
    cache.store(name, [code])
    return code


@functools.cache
def _own_code() -> bytes:
    """A digest of hlox's files, and of the versions of the libraries that shape its output."""
    root = Path(__file__).parent.parent
    digest = hashlib.sha256(f"{llvmlite.__version__} {np.__version__} {ml_dtypes.__version__}".encode())
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".ll")):
                with open(os.path.join(folder, name), "rb") as file:
                    digest.update(name.encode() + file.read())
    return digest.digest()


def _open_plainly(path: str, flags: int) -> int:
    """Follows no link and waits for no pipe, whatever has been left in the folder."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _checksum(key: str, body: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(body)
    return digest.digest()


def _blocks(nbytes: int) -> int:
    return ceil_div(nbytes, _BLOCK)
