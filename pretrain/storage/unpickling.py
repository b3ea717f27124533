"""Pickles as plain data: numbers, strings, lists, tuples and arrays of those. Nothing is imported or called.

NumPy's own classes would take raw pointers from a pickle, so inert stand-ins replace them. The unpickler is the
standard library's Python one, since only that lets opcodes be refused: the C one allocates whatever a memo index asks.
"""

import pickle
import re
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np

_OPCODES = """PROTO FRAME STOP MARK NONE NEWTRUE NEWFALSE INT LONG LONG1 BININT BININT1 BININT2 FLOAT BINFLOAT
    BINSTRING SHORT_BINSTRING BINBYTES SHORT_BINBYTES BINUNICODE SHORT_BINUNICODE EMPTY_LIST LIST APPEND APPENDS
    EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 PUT BINPUT LONG_BINPUT MEMOIZE GET BINGET LONG_BINGET
    GLOBAL STACK_GLOBAL REDUCE BUILD"""
_OBJECT_OPCODES = """EMPTY_DICT DICT SETITEM SETITEMS EMPTY_SET ADDITEMS FROZENSET NEWOBJ NEWOBJ_EX BINPERSID
    POP POP_MARK LONG4 BINBYTES8 BINUNICODE8"""
_BROKEN = (pickle.UnpicklingError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class RefusedPickle(Exception):
    """The pickle is broken, too large, or more than plain data."""


def load_plain(file: IO[bytes], max_bytes: int) -> Any:
    """The next pickle of a file. An array comes as a `PickledArray`."""
    return _load(file, max_bytes, _PLAIN_OPCODES, _find_plain_class)


def load_inert(
    file: IO[bytes], max_bytes: int, stand_ins: Mapping[tuple[str, str], Any], resolve: Callable[[Any], Any]
) -> Any:
    """The next pickle of a file, with dicts and sets too. Any object that has no stand-in comes as an `Inert`."""
    return _load(file, max_bytes, _INERT_OPCODES, lambda *name: stand_ins.get(name, Inert), resolve)


def _load(
    file: IO[bytes], max_bytes: int, opcodes: "_Opcodes", find_class: Callable, resolve: Callable | None = None
) -> Any:
    unpickler: Any = pickle._Unpickler(_Bounded(file, max_bytes), encoding="latin1")
    unpickler.dispatch, unpickler.find_class, unpickler.persistent_load = opcodes, find_class, resolve
    try:
        return unpickler.load()
    except _BROKEN as error:
        raise RefusedPickle("a broken pickle") from error


class Inert:
    """Replaces an object, a function or a call's result, and ignores all its arguments."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> "Inert":
        return self

    __setitem__ = append = extend = add = __call__


class _Dtype:
    __slots__ = ("code",)

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufO][1248]", code):
            raise RefusedPickle("an array of something other than numbers")
        self.code = code

    def __setstate__(self, state: tuple) -> None:
        self.code = (">" if state[1] == ">" else "<") + self.code[-2:]


class PickledArray:
    """`values` is flat: a list for an array of objects, else a NumPy array."""

    __slots__ = ("shape", "values")

    def __init__(self, *_: object) -> None:
        self.shape: tuple[int, ...] = (0,)
        self.values: list | np.ndarray = []

    def __setstate__(self, state: tuple) -> None:
        _, self.shape, dtype, is_fortran, content = state
        if "O" not in dtype.code:
            self.values = np.frombuffer(_as_bytes(content), dtype.code)
            if is_fortran:
                self.values = self.values.reshape(self.shape, order="F").ravel()
        elif isinstance(content, list):
            self.values = content
        else:
            raise TypeError(type(content))


def _as_bytes(content: str | bytes, _encoding: str = "") -> bytes:
    """Python 2 wrote bytes as text, and so does protocol 2."""
    return content if isinstance(content, bytes) else content.encode("latin1")


_STAND_INS: dict[tuple[str, str], Any] = {
    ("numpy.core.multiarray", "_reconstruct"): PickledArray,
    ("numpy._core.multiarray", "_reconstruct"): PickledArray,
    ("numpy", "ndarray"): None,
    ("numpy", "dtype"): _Dtype,
    ("_codecs", "encode"): _as_bytes,
}


class _Opcodes(dict[int, Callable]):
    def __missing__(self, opcode: int) -> Callable:
        raise RefusedPickle(f"a pickle of more than plain data (opcode {opcode:#04x})")


def _handlers(names: str) -> dict[int, Callable]:
    return {code: pickle._Unpickler.dispatch[code] for code in (getattr(pickle, name)[0] for name in names.split())}


_PLAIN_OPCODES = _Opcodes(_handlers(_OPCODES))
# BUILD would set attributes, which nothing here needs.
_INERT_OPCODES = _Opcodes(_handlers(f"{_OPCODES} {_OBJECT_OPCODES}") | {pickle.BUILD[0]: lambda self: self.stack.pop()})


def _find_plain_class(module: str, name: str) -> Any:
    if (module, name) not in _STAND_INS:
        raise RefusedPickle(f"a pickle that asks for {f'{module}.{name}'[:80]!r}, which could run code")
    return _STAND_INS[module, name]


class _Bounded:
    def __init__(self, file: IO[bytes], max_bytes: int) -> None:
        self._file, self._max_bytes, self._remaining = file, max_bytes, max_bytes

    def read(self, size: int, /) -> bytes:
        self._spend(size)
        if len(content := self._file.read(size)) < size:
            raise RefusedPickle("a pickle that is cut short")
        return content

    def readline(self) -> bytes:
        self._spend(len(line := self._file.readline(256)))
        return line

    def _spend(self, size: int) -> None:
        self._remaining -= size
        if self._remaining < 0:
            raise RefusedPickle(f"a pickle that is broken, or longer than {self._max_bytes:,} bytes")
