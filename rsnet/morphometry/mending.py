"""Optional repairs of a mask: bridging small gaps, and dropping short pieces."""

import numpy as np
from PIL import Image, ImageDraw

from rsnet.data.masks import Mask
from rsnet.morphometry import pixels
from rsnet.morphometry.centreline import Centreline
from rsnet.morphometry.paths import norm, normal, unit

_AHEAD = np.cos(np.radians(45))


def bridge_gaps(mask: Mask, lines: Centreline, gap: float) -> Mask:
    """Draws each line on, at its own width, to the nearest structure that lies ahead of its tip within `gap` pixels."""
    is_tip, segments = lines.degrees == 1, lines.segments
    behind = segments.inward(lines.points, lines.points, np.maximum(2 * lines.widths[segments.ends], 6))[is_tip]
    tips, rim = lines.points[lines.tips], pixels.rim(mask)
    picture = Image.fromarray(mask)
    draw = ImageDraw.Draw(picture)
    for tip, heading, width in zip(tips, unit(tips - behind), lines.widths[lines.tips], strict=True):
        offsets = (
            rim.data[rim.query_ball_point(tip, gap + 0.75)] - tip
        )  # The far side's pixels begin before their centres.
        ahead = offsets @ heading
        offsets = offsets[(ahead > 1.2) & (ahead >= _AHEAD * norm(offsets))]
        if len(offsets):
            start, stop = tip - heading * min(width / 2 + 0.5, 2), tip + offsets[norm(offsets).argmin()]
            # Pillow's even widths lie half a pixel to one side, so the bridge is drawn as a polygon around a thin line.
            side = normal(unit(stop - start)) * max(width - 1, 0) / 2
            corners = np.rint([start + side, stop + side, stop - side, start - side])
            draw.line(np.rint([start, stop])[:, ::-1].ravel().tolist(), fill=1)
            draw.polygon(corners[:, ::-1].ravel().tolist(), fill=1)
    return np.asarray(picture.convert("L")) > 0


def without_short_pieces(mask: Mask, lines: Centreline, shortest: float) -> Mask:
    """The mask without the pieces whose centreline is shorter than `shortest`, in the unit of `lines`."""
    return pixels.find_runs(mask).painted(mask, lines.pieces.sum(lines.lengths) < shortest, False)
