"""Many polylines in one array, so that NumPy works on all of them at once."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

Points = Float[np.ndarray, "n 2"]  # (row, column), with the centres of pixels at whole numbers.
Values = Float[np.ndarray, " n"]
Flags = Bool[np.ndarray, " n"]
Indices = Int[np.ndarray, " k"]


def norm(vectors: Float[np.ndarray, "*n 2"]) -> Float[np.ndarray, "*n"]:
    """The length of each vector."""
    return np.sqrt(vectors[..., 0] ** 2 + vectors[..., 1] ** 2)


def unit(vectors: Float[np.ndarray, "*n 2"]) -> Float[np.ndarray, "*n 2"]:
    """Each vector scaled to length one. A zero vector stays zero."""
    return vectors / np.maximum(norm(vectors), 1e-12)[..., None]


def normal(vectors: Float[np.ndarray, "*n 2"]) -> Float[np.ndarray, "*n 2"]:
    """Each vector turned by a right angle."""
    return vectors[..., ::-1] * [1, -1]


def dot(a: Float[np.ndarray, "*n 2"], b: Float[np.ndarray, "*n 2"]) -> Float[np.ndarray, "*n"]:
    """The scalar product of each pair of vectors."""
    return a[..., 0] * b[..., 0] + a[..., 1] * b[..., 1]


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """The quotient, or NaN where the divisor is not positive."""
    return above / np.where(below > 0, below, np.nan)


@dataclasses.dataclass(frozen=True)
class Paths:
    """Divides an array of points into paths: the first `counts[0]` points, the next `counts[1]`, and so on."""

    counts: Int[np.ndarray, " paths"]

    @classmethod
    def starting_at(cls, is_first: Flags) -> "Paths":
        """The paths that begin at the flagged points."""
        return cls(np.diff(np.flatnonzero(is_first), append=len(is_first)))

    def __len__(self) -> int:
        return len(self.counts)

    @functools.cached_property
    def owner(self) -> Int[np.ndarray, " n"]:
        """The path that each point belongs to."""
        return np.repeat(np.arange(len(self)), self.counts)

    @functools.cached_property
    def last(self) -> Indices:
        return np.cumsum(self.counts) - 1

    @functools.cached_property
    def first(self) -> Indices:
        return self.last + 1 - self.counts

    @functools.cached_property
    def ends(self) -> Int[np.ndarray, "paths 2"]:
        return np.stack([self.first, self.last], axis=1)

    @functools.cached_property
    def rank(self) -> Int[np.ndarray, " n"]:
        """Each point's position in its path, from 0."""
        return np.arange(len(self.owner)) - self.first[self.owner]

    def select(self, keep: Flags) -> "Paths":
        """The division of `points[keep]`."""
        return Paths(np.bincount(self.owner[keep], minlength=len(self)))

    def sum(self, values: Values) -> Float[np.ndarray, " paths"]:
        return np.bincount(self.owner, values, len(self))

    def argmax(self, values: Values) -> Indices:
        """The index of each path's largest value."""
        largest = np.flatnonzero(values == np.maximum.reduceat(values, self.first)[self.owner])
        return largest[np.searchsorted(largest, self.first)]

    def steps(self, points: Points) -> Points:
        """The vector to each point from the one before it, which is zero at the start of a path."""
        steps = np.diff(points, axis=0, prepend=points[:1])
        steps[self.first] = 0
        return steps

    def from_ends(self, points: Points) -> Float[np.ndarray, "n 2"]:
        """The distances along the path from each point to the path's start and to its end."""
        travelled = np.cumsum(norm(self.steps(points)))
        return np.abs(travelled[:, None] - np.repeat(travelled[self.ends], self.counts, axis=0))

    def inward(self, points: Points, values: np.ndarray, distances: Float[np.ndarray, "paths 2"]) -> np.ndarray:
        """The values at the given distances from each path's start and end, but not beyond its other end."""
        steps = norm(self.steps(points))
        steps[self.first] = 1  # This keeps the paths apart on a common axis.
        travelled = np.cumsum(steps)
        at_ends = travelled[self.ends]
        stops = np.clip(at_ends + distances * [1, -1], at_ends[:, :1], at_ends[:, 1:])
        return interpolate(stops, travelled, values)

    def smooth(self, values: Float[np.ndarray, "n *k"], sigma: float) -> Float[np.ndarray, "n *k"]:
        """A Gaussian average along each path, over `sigma` points, that leaves both ends where they are."""
        values, fixed = values.copy(), values[self.ends]
        for _ in range(round(2 * sigma**2)):  # Each round adds a variance of one half.
            values[1:-1] = 0.5 * values[1:-1] + 0.25 * (values[:-2] + values[2:])
            values[self.ends] = fixed
        return values

    def window_sum(self, values: Float[np.ndarray, "n *k"], reach: int) -> Float[np.ndarray, "n *k"]:
        """The sum over each point and up to `reach` points of its path on either side."""
        index = np.arange(len(values))
        totals = np.zeros((len(values) + 1, *values.shape[1:]))
        np.cumsum(values, axis=0, out=totals[1:])
        stop = np.minimum(index + reach, self.last[self.owner]) + 1
        return totals[stop] - totals[np.maximum(index - reach, self.first[self.owner])]

    def window_mean(self, values: Values, reach: int) -> Values:
        return self.window_sum(values, reach) / self.window_sum(np.ones(len(values)), reach)

    def fill(self, values: Shaped[np.ndarray, " n"], known: Flags) -> Shaped[np.ndarray, " n"]:
        """Gives each point the value of the nearest known point in its path. Paths with none stay as they are."""
        index, far = np.arange(len(values)), 3 * len(values)
        before = np.maximum.accumulate(np.where(known, index, -far))
        after = np.minimum.accumulate(np.where(known, index, far)[::-1])[::-1]
        before = np.where(before >= self.first[self.owner], before, -far)
        after = np.where(after <= self.last[self.owner], after, far)
        nearest = np.where(index - before <= after - index, before, after)
        return values[np.where(np.abs(nearest) == far, index, nearest)]


def interpolate(stops: np.ndarray, positions: Values, values: Float[np.ndarray, "n *k"]) -> np.ndarray:
    """`np.interp` for scalars or vectors."""
    if not len(values):  # NumPy refuses this even when there are no stops.
        return np.zeros(stops.shape + values.shape[1:])
    if values.ndim == 1:
        return np.interp(stops, positions, values)
    return np.stack([np.interp(stops, positions, column) for column in values.T], axis=-1)


def resample(paths: Paths, values: Float[np.ndarray, "n k"], steps: Values) -> tuple[Paths, Float[np.ndarray, "m k"]]:
    """New points from end to end of each path, evenly spaced and about one apart.

    `steps` is the distance to each point from the one before it, in units of the wanted spacing.
    """
    steps = steps + 1e-6  # Interpolation needs positions that rise strictly.
    position = np.cumsum(steps)
    start, span = position[paths.first], position[paths.last] - position[paths.first]
    even = Paths(np.maximum(np.ceil(span).astype(int), 2) + 1)
    stops = start[even.owner] + even.rank * (span / (even.counts - 1))[even.owner]
    stops[even.last] = position[paths.last]
    return even, interpolate(stops, position, values)
