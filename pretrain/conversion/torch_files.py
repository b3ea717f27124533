"""Files of `torch.save`, zipped or older, with each tensor left on the disk until it is asked for.

`torch.load` would either run a file's code or refuse the many checkpoints that hold objects beside their tensors.
"""

import math
import struct
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import torch

from pretrain.errors import UserError, brief
from pretrain.storage.text import open_bytes
from pretrain.storage.unpickling import Inert, RefusedPickle, load_inert

_ZIP = b"PK\x03\x04"
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_BROKEN_ZIP = (zipfile.BadZipFile, EOFError, RuntimeError)  # the last for flags that ask for encryption and the like
_SIGNS_OF_DAMAGE = (*_BROKEN_ZIP, RefusedPickle, struct.error, LookupError, TypeError, ValueError)
_STORAGE_TYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


def is_torch_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with open_bytes(path) as file:
        start = file.read(512)
    return _OLD_MAGIC in start[:32] or (start.startswith(_ZIP) and b"/data.pkl" in start)


def load_lazily(path: Path) -> Any:
    """What was saved, with a `SavedTensor` for each tensor and an `Inert` for each other object."""
    archive = _Archive(path)
    with open_bytes(path) as file:
        try:
            return archive.load_zipped(file) if file.peek(4).startswith(_ZIP) else archive.load_old(file)
        except _SIGNS_OF_DAMAGE as error:
            raise damaged(path, brief(error)) from None


def read_values(path: Path, start: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    """Read instead of memory-mapping, so that the memory is freed with the tensor."""
    values = torch.empty(count, dtype=dtype)
    with open_bytes(path) as file:
        file.seek(start)
        if count and file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
            raise damaged(path, "it ends within a tensor")
    return values


def damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is incomplete or damaged: {cause}.", "Copy it again, or use another checkpoint.")


@dataclass(eq=False)
class _Archive:
    path: Path
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The first byte and the length of each storage."""

    def load_zipped(self, file: IO[bytes]) -> Any:
        with zipfile.ZipFile(file) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
                raise ValueError("its parts are compressed, which torch.save never does")
            if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
                raise ValueError("its numbers are big-endian")
            with archive.open(members["data.pkl"]) as content:
                saved = self._unpickle(content)
        for key in self.dtypes:
            member = members[f"data/{key}"]
            file.seek(member.header_offset + 26)  # where its own header gives the lengths of its name and padding
            self.spans[key] = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))), member.file_size
        return saved

    def load_old(self, file: IO[bytes]) -> Any:
        _magic, _version, _machine, saved, keys = (self._unpickle(file) for _ in range(5))
        for key in keys:
            size = struct.unpack("<Q", file.read(8))[0] * self.dtypes[key].itemsize
            self.spans[key] = file.tell(), size
            if file.tell() + size > self.path.stat().st_size:
                raise ValueError("it ends within a tensor")
            file.seek(size, 1)
        return saved

    def _unpickle(self, file: IO[bytes]) -> Any:
        return load_inert(file, self.path.stat().st_size, _STAND_INS, self._storage)

    def _storage(self, reference: tuple) -> "_Storage | type[Inert]":
        if reference[0] == "module":  # how old files name the class of a pickled nn.Module
            return Inert
        _, dtype, key, _device, _count, *view = reference
        self.dtypes[key] = dtype if isinstance(dtype, torch.dtype) else torch.uint8
        return _Storage(self, key, int(view[0][1]) if view and view[0] else 0)


@dataclass(frozen=True)
class _Storage:
    archive: _Archive
    key: str
    offset: int


@dataclass(frozen=True)
class SavedTensor:
    """Two are equal if they are the same bytes of the same file, as tied weights are."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.storage.archive.dtypes[self.storage.key]

    def read(self) -> torch.Tensor:
        reach = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.read_flat(0, reach if self.count else 0).as_strided(self.shape, self.strides).contiguous()

    def read_flat(self, start: int, count: int) -> torch.Tensor:
        archive, key, start = self.storage.archive, self.storage.key, self.storage.offset + self.offset + start
        (first_byte, size), dtype = archive.spans.get(key, (0, 0)), self.dtype
        if (start + count) * dtype.itemsize > size:
            raise damaged(archive.path, "a tensor reaches beyond its storage")
        return read_values(archive.path, first_byte + start * dtype.itemsize, count, dtype)


def _tensor(storage: Any, offset: int, shape: tuple, strides: tuple, *_: object) -> SavedTensor:
    are_sizes = all(type(number) is int and number >= 0 for number in (offset, *shape, *strides))
    if not (isinstance(storage, _Storage) and are_sizes and len(shape) == len(strides)):
        raise RefusedPickle("a tensor without a storage or a shape")
    return SavedTensor(storage, offset, tuple(shape), tuple(strides))


_STAND_INS: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): dict,
    ("torch", "Size"): tuple,
    ("torch._utils", "_rebuild_tensor"): _tensor,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *_: tensor,
    ("torch._tensor", "_rebuild_from_type_v2"): lambda rebuild, _type, arguments, _state: rebuild(*arguments),
    **{(home, f"{name}Storage"): dtype for name, dtype in _STORAGE_TYPES.items() for home in ("torch", "torch.cuda")},
}
