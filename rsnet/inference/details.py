"""What `predict` notes beside each mask, for the commands that read the mask later."""

import base64
import zlib
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from rsnet.data.images import check_size
from rsnet.data.masks import Mask
from rsnet.errors import RsnetError
from rsnet.runtime import outputs


class Details(NamedTuple):
    stem: str  # What the names of all of this photo's outputs start with.
    class_name: str  # Empty for a model of one class.
    region: Mask | None  # The field of view that was used, less any padding. None is the whole photo.


def encode_region(region: Mask | None) -> dict[str, Any] | None:
    """The region as a few kilobytes of JSON."""
    if region is None:
        return None
    return {"shape": region.shape, "bits": base64.b64encode(zlib.compress(np.packbits(region).tobytes(), 1)).decode()}


def details_of(mask: epath.Path) -> Details | None:
    """The details of a mask that `predict` wrote, even if it has been corrected since. For other files it is None."""
    record = outputs.record_of(mask)
    if record is None or "class_name" not in record.details:
        return None
    try:
        stored = record.details["region"]
        return Details(record.details["stem"], record.details["class_name"], stored and _decode_region(stored, mask))
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise RsnetError(f"{mask}: its record in {outputs.RECORDS} is damaged; predict the photo again") from error


def _decode_region(stored: dict[str, Any], name: object) -> Mask:
    height, width = stored["shape"]
    check_size(height, width, name)
    packed = zlib.decompressobj().decompress(base64.b64decode(stored["bits"]), height * width // 8 + 1)
    return np.unpackbits(np.frombuffer(packed, np.uint8))[: height * width].reshape(height, width).view(bool)
