"""Loads the plugin's native code, and lays out the table of functions that JAX is given."""

from __future__ import annotations

import atexit
import ctypes
import os
import re
import threading
from collections.abc import Callable
from importlib import resources
from string import Template
from typing import Any

from hlox.jax.pjrt import api
from hlox.jax.pjrt.records import Arena, immortal
from hlox.kernel import jit
from hlox.runtime import cache

_ALIASES = {
    "Client_Destroy": "hlox_nothing",
    "Error_ForEachPayload": "hlox_nothing",
    "Event_Await": "Event_Error",
    "Layout_Destroy": "hlox_nothing",
    "LoadedExecutable_Delete": "hlox_nothing",
    "LoadedExecutable_Destroy": "Executable_Destroy",
    "Plugin_Initialize": "hlox_nothing",
}
_CAPSULE_NAME = b"pjrt_c_api"


class Library:
    """The code of entry.ll and buffers.ll. The constructor takes the two functions that it calls back."""

    def __init__(self, dispatch: Callable[[int, int], None], describe: Callable[[Any], bytes]) -> None:
        target, source = jit.host_target(), _source()
        exports = re.findall(r"^(?:define ptr @|@(?=hlox_))(\w+)", source, re.MULTILINE)
        self._code = jit.load(cache.object_code(source, target), exports)
        self._arena = Arena()
        self._set("hlox_dispatch", immortal(dispatch))
        self._set("hlox_describe", immortal(describe))
        self._enable_thread_cleanup()
        self._note_threads()
        os.register_at_fork(after_in_child=self._note_threads)
        atexit.register(ctypes.CFUNCTYPE(None)(self._code["hlox_see_guests_out"]))
        self.event, self.nothing = self._code["hlox_event"], self._code["hlox_nothing"]
        self.memory_methods = self._code["hlox_memory_methods"]
        signature = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t, ctypes.py_object)
        self.new_buffer: Callable[[int, Any], int] = signature(self._code["hlox_new_buffer"])
        immortal(self)

    def capsule(self) -> object:
        """A `PJRT_Api` with its chain of extensions."""
        extension = 0
        for kind, names in api.EXTENSIONS.items():
            extension = self._table([kind, extension], names)
        major, minor = api.VERSION
        # The version is a structure of its own, of 24 bytes.
        table = self._table([extension, 24, 0, major | minor << 32], api.CORE)
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_size_t] * 3)
        return signature(("PyCapsule_New", ctypes.pythonapi))(table, self._arena.text(_CAPSULE_NAME)[0], 0)

    def _note_threads(self) -> None:
        self._set("hlox_guests", 0)
        self._set("hlox_main_thread", threading.main_thread().ident or 0)

    def _enable_thread_cleanup(self) -> None:
        """Gives `prepare_for_shutdown` what it needs. A thread's record is freed when the thread ends."""
        libc = ctypes.CDLL(None)
        push = getattr(libc, "_pthread_cleanup_push", None)
        if push and libc.pthread_key_create(ctypes.c_void_p(self._code["hlox_cleanup_key"]), libc.free) == 0:
            self._set("hlox_push_cleanup", ctypes.cast(push, ctypes.c_void_p).value or 0)

    def _set(self, variable: str, value: int) -> None:
        ctypes.c_size_t.from_address(self._code[variable]).value = value

    def _table(self, header: list[int], names: list[str]) -> int:
        """A structure of its own size in bytes, the header, and the addresses of the functions."""
        words = [*header, *(self._code[_ALIASES.get(name, name)] for name in names)]
        return self._arena.words([8 + 8 * len(words), *words])


def _source() -> str:
    """The two files, and for each function that they lack, one that passes its number on."""
    files = [resources.files(__package__).joinpath(name) for name in ("entry.ll", "buffers.ll")]
    parts = [Template(file.read_text(encoding="utf-8")).substitute(api.NUMBERS) for file in files]
    defined = {*_ALIASES, *re.findall(r"^define ptr @(\w+)", "".join(parts), re.MULTILINE)}
    for name, number in api.NUMBERS.items():
        if name not in defined:
            route = "answer" if api.takes_handle(name) else "python"
            call = f"%error = tail call ptr @{route}(ptr %arguments, i64 {number})"
            parts.append(f"define ptr @{name}(ptr %arguments) nounwind {{\n{call}\nret ptr %error\n}}")
    return "\n".join(parts)
