"""Prepared training images, kept on disk within a size limit, so that each is decoded and resized only once.

An image is stored in vertical strips, (strips, height, STRIP, words), so that the part around a crop lies in a few
contiguous runs of its file, however wide the image is. The file's name is a digest of all that went into it.
"""

import contextlib
import hashlib
import io
import logging
import math
import os
import shutil
import threading
import time
from collections.abc import Sequence
from importlib import metadata

import numpy as np
from jaxtyping import Float, Int, UInt32

from rsnet.data.dataset import Dataset
from rsnet.errors import RsnetError
from rsnet.pipeline import packing
from rsnet.pipeline.preprocessing import Preprocessing
from rsnet.runtime import files

log = logging.getLogger(__name__)
STRIP = 64
WORD_BYTES = 4
KEPT_SHARE = 0.9  # Trimming leaves this share of the limit in use, so that it need not happen at every write.
_FORMAT = 1  # Raise this whenever the same example and settings would be stored differently.
_SPARE_BYTES = 2 * 10**9  # This much of the disk is left free, for checkpoints and for other programs.


class Stored:
    """An open image, of which parts can be read. For small parts, mapping the file would cost more than reading it.

    Attributes:
        shape: (strips, height, STRIP, words).
        statistics: (2, channels).
    """

    def __init__(self, file: io.BufferedIOBase, shape: tuple[int, int, int, int], channels: int) -> None:
        self._file, self.shape = file, shape
        self.statistics: Float[np.ndarray, "2 channels"] = np.zeros((2, channels), np.float32)
        file.seek(WORD_BYTES * math.prod(shape))
        if file.readinto(self.statistics.data) != self.statistics.nbytes:
            self.statistics[:] = 0

    def close(self) -> None:
        self._file.close()

    def read_into(self, target: np.ndarray, start: int = 0) -> None:
        """Fills a contiguous array from this byte on."""
        self._file.seek(start)
        self._file.readinto(target.data)

    def read_patch(self, target: UInt32[np.ndarray, "strips h strip words"], first_strip: int, top: int) -> None:
        """Fills `target` with the strips from this one on, from this row down, as far as the image reaches."""
        strips, height, _, words = self.shape
        for part, strip in zip(target[:, : height - top], range(first_strip, strips), strict=False):
            self.read_into(part, (strip * height + top) * STRIP * words * WORD_BYTES)

    def read_pixels(self, points: Int[np.ndarray, "n 2"]) -> UInt32[np.ndarray, "n words"]:
        """The words at these rows and columns."""
        _, height, _, words = self.shape
        size, parts = words * WORD_BYTES, []
        for row, column in points.tolist():
            self._file.seek(((column // STRIP * height + row) * STRIP + column % STRIP) * size)
            parts.append(self._file.read(size))
        return np.frombuffer(b"".join(parts), np.uint32).reshape(-1, words)


class PreparedImages:
    """Some images of a data set, each prepared when it is first needed. Threads and processes can share the cache.

    Attributes:
        layout: How a pixel is packed.
        sizes: Each image's (height, width) after resizing.
        lengths: How many words each image's strips hold.
        lacks_room: Whether some images cannot be stored, so that an open one may lie in memory.
    """

    def __init__(
        self, dataset: Dataset, indices: Sequence[int], settings: Preprocessing, with_marks: bool, limit: float
    ) -> None:
        """`limit` is the most bytes that the cache's folder may hold, of this set and of any other."""
        self._dataset, self._indices, self._settings, self._with_marks = dataset, list(indices), settings, with_marks
        self.layout = packing.Layout(settings.channels, settings.bits, max(len(dataset.classes), 1))
        natives = [(dataset.facts[index].height, dataset.facts[index].width) for index in indices]
        self._scaled = [
            settings.scaled_size(native, dataset.diameter(index))
            for native, index in zip(natives, indices, strict=True)
        ]
        self.sizes = np.array(natives if settings.blur else self._scaled)
        self.lengths = -(-self.sizes[:, 1] // STRIP) * self.sizes[:, 0] * STRIP * self.layout.words
        self._folder, self._limit = files.cache_folder("prepared"), limit
        self._recipe = repr((_FORMAT, metadata.version("rsnet"), settings, with_marks))
        self._paths: dict[int, str] = {}
        self._locks, self._writing = [threading.Lock() for _ in indices], threading.Lock()
        self._room, self.lacks_room = 0.0, False

    def __len__(self) -> int:
        return len(self._indices)

    def open(self, number: int) -> contextlib.closing[Stored]:
        """Opens an image, for a `with` statement."""
        height, width = self.sizes[number].tolist()
        shape = math.ceil(width / STRIP), height, STRIP, self.layout.words
        with self._locks[number]:  # A second thread waits for the image, and does not prepare it as well.
            image = self._find(number, shape)
            if image is None:
                content = self._prepare(number)
                self._write(self._paths[number], content)
                # An open file takes no memory, so the content is kept only if it could not be stored.
                image = self._find(number, shape) or Stored(io.BytesIO(content.data), shape, self.layout.channels)
        return contextlib.closing(image)

    def _find(self, number: int, shape: tuple[int, int, int, int]) -> Stored | None:
        is_first_use = number not in self._paths
        if is_first_use:
            key = f"{self._recipe} {self._scaled[number]} {self._dataset.fingerprint(self._indices[number])}"
            self._paths[number] = os.path.join(self._folder, hashlib.sha256(key.encode()).hexdigest()[:32])
            with contextlib.suppress(OSError):
                os.utime(self._paths[number])  # Trimming takes the files that have gone unused for longest.
        try:
            # Only a buffered file is sure to read all that is asked for. A small buffer keeps it from reading more.
            image = Stored(io.BufferedReader(io.FileIO(self._paths[number]), 16), shape, self.layout.channels)
        except OSError:
            return None
        # The last word is a unit of contrast, which is zero only if the file is cut short or was left unwritten.
        if image.statistics[-1, -1]:
            return image
        image.close()
        return None

    def _prepare(self, number: int) -> UInt32[np.ndarray, " words"]:
        example, (height, width) = self._dataset[self._indices[number]], self.sizes[number]
        words, statistics = packing.pack_example(example, self._settings, self._scaled[number], self._with_marks)
        strips = np.asarray(words).reshape(len(words), -1, STRIP, self.layout.words)[
            :height, : math.ceil(width / STRIP)
        ]
        content = np.empty(strips.size + statistics.size, np.uint32)
        content[: strips.size].reshape(strips.swapaxes(0, 1).shape)[:] = strips.swapaxes(0, 1)
        content[strips.size :] = np.asarray(statistics).ravel().view(np.uint32)
        return content

    def _write(self, path: str, content: np.ndarray) -> None:
        """Stores an image if there is room. Without room, training is slower and gives the same result."""
        try:
            with self._writing:
                if self._room < content.nbytes:
                    self._room = self._trim(content.nbytes)
                if self._room < content.nbytes:
                    raise RsnetError("there is no room")
                self._room -= content.nbytes
            files.write_bytes(files.to_path(path), content.data)  # type: ignore[arg-type]
        except (RsnetError, OSError) as error:
            self._warn(error)

    def _warn(self, reason: object) -> None:
        if not self.lacks_room:
            self.lacks_room = True
            advice = "raise data.cache_gb, or set XDG_CACHE_HOME to a folder on a larger disk"
            log.warning("prepared images cannot be kept in %s (%s); %s", self._folder, reason, advice)

    def _trim(self, needed: int) -> float:
        """Deletes the oldest files to make room, and gives the bytes that may be written before it is called again."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # The photos may be patients'.
        found = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
                status = entry.stat()
                is_being_written = entry.name.startswith(".") and time.time() - status.st_mtime < 3600
                found += [] if is_being_written else [(status.st_mtime, status.st_size, entry.path)]
        used = sum(size for _, size, _ in found)
        limit = min(self._limit, used + shutil.disk_usage(self._folder).free - _SPARE_BYTES)
        if limit < min(self._limit, WORD_BYTES * self.lengths.sum()):
            self._warn("the disk has no room for all of them")
        for _, size, path in sorted(found):
            if used <= min(KEPT_SHARE * limit, limit - needed):
                break
            files.remove(files.to_path(path))
            used -= size
        # Other processes write here too, so the folder is looked at again after each tenth of the limit.
        return min(limit - used, max((1 - KEPT_SHARE) * limit, needed))
