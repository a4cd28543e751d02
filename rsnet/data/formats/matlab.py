"""The numeric arrays in a MATLAB file of versions 5 to 7, after MathWorks' "MAT-File Format".

SciPy's reader trusts the sizes and type codes in a file, so a damaged one can exhaust memory or crash the process.
"""

import zlib
from collections.abc import Iterator

import numpy as np

from rsnet.data.formats.decoded import check_bytes
from rsnet.errors import RsnetError

_NUMBER_TYPES = {1: "i1", 2: "u1", 3: "<i2", 4: "<u2", 5: "<i4", 6: "<u4", 7: "<f4", 9: "<f8", 12: "<i8", 13: "<u8"}
_MATRIX, _COMPRESSED = 14, 15
_CELL, _STRUCT, _NUMERIC = 1, 2, range(6, 16)
_COMPLEX_FLAG = 0x08
_MAX_DEPTH, _MAX_ELEMENTS = 8, 10_000


def read_arrays(content: bytes, name: object) -> dict[str, np.ndarray]:
    """Every real array in the file, by a name such as `groundTruth.Segmentation`."""
    if content[124:128] != b"\0\x01IM":
        raise RsnetError(f"{name}: only MATLAB's formats 5 to 7 are read; save it again with save(..., '-v7')")
    reader = _Reader(name)
    for kind, body in reader.elements(memoryview(content)[128:]):
        if kind == _COMPRESSED:
            kind, body = next(reader.elements(reader.inflate(body)))
        if kind == _MATRIX:
            reader.read_matrix(body, ())
    return reader.arrays


class _Reader:
    """Collects a file's arrays, and holds the whole file to the limits on size and on the number of elements."""

    def __init__(self, name: object) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._name, self._bytes, self._elements = name, 0, 0

    def inflate(self, body: memoryview) -> memoryview:
        # The first eight bytes are a tag that gives the size of the rest.
        size = 8 + int.from_bytes(zlib.decompressobj().decompress(body, 8)[4:], "little")
        self._bytes += size
        check_bytes(self._bytes, self._name)
        return memoryview(zlib.decompressobj().decompress(body, size))

    def elements(self, data: memoryview) -> Iterator[tuple[int, memoryview]]:
        """The type code and the content of each element in a sequence."""
        while len(data) >= 8:
            self._elements += 1
            if self._elements > _MAX_ELEMENTS:
                raise RsnetError(f"{self._name}: has more than {_MAX_ELEMENTS} parts; save the image alone")
            kind, size = np.frombuffer(data, "<u4", 2).tolist()
            if kind >> 16:  # Up to four bytes share their tag's eight.
                yield kind & 0xFFFF, data[4 : 4 + (kind >> 16)]
                data = data[8:]
            else:
                yield kind, data[8 : 8 + size]
                data = data[8 + size + (0 if kind == _COMPRESSED else -size % 8) :]

    def read_matrix(self, body: memoryview, path: tuple[str, ...]) -> None:
        """Adds a numeric array, or those inside a struct or a cell. Text, sparse arrays and objects are skipped."""
        if len(path) > _MAX_DEPTH:
            raise RsnetError(f"{self._name}: is nested more than {_MAX_DEPTH} deep; save the image alone")
        parts = list(self.elements(body))
        if len(parts) < 4:
            return
        (_, flags), (_, shape), (_, own_name), *rest = parts
        path = path or (_text(own_name),)
        if flags[0] in _NUMERIC and not flags[1] & _COMPLEX_FLAG:
            kind, numbers = rest[0]
            array = np.frombuffer(numbers, _NUMBER_TYPES[kind]).reshape(np.frombuffer(shape, "<i4"), order="F")
            self.arrays[".".join(path)] = array
        elif flags[0] == _CELL:
            for index, (_, cell) in enumerate(rest):
                self.read_matrix(cell, (*path, str(index + 1)))
        elif flags[0] == _STRUCT:
            (_, length), (_, names), *values = rest
            step = int.from_bytes(length, "little")
            for index, (_, value) in enumerate(values):
                record, start = divmod(index * step, len(names))
                field = _text(names[start : start + step])
                self.read_matrix(value, (*path, f"{record + 1}.{field}" if record else field))


def _text(data: memoryview) -> str:
    return bytes(data[:64]).split(b"\0")[0].decode("latin-1")
