"""From a mask's skeleton to a graph with the ends and junctions that a person would count."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csgraph

from rsnet import ops
from rsnet.data.masks import Mask
from rsnet.morphometry import pixels
from rsnet.morphometry.paths import Flags, Indices, Paths, Points, Values, dot, norm, unit
from rsnet.ops import tiles
from rsnet.runtime import files

Edges = Int[np.ndarray, "e 2"]
_LONGEST_SPUR = 3.5  # In half-widths of the line that it leaves, from that line's centre.
_SHALLOWEST_CROSSING = np.radians(8)
_STRAIGHT_ON = np.cos(np.radians(30))  # A line keeps its direction this well through a crossing.


class Vertices(NamedTuple):
    points: Points
    radii: Values  # The distance to the outline.
    piece: Indices


class Graph(NamedTuple):
    """Paths of skeleton pixels between nodes. A node is an end, a junction, or one point of a closed loop."""

    vertices: Vertices
    paths: Paths
    route: Indices  # The vertices along the paths.

    @property
    def nodes(self) -> Int[np.ndarray, "paths 2"]:
        return self.route[self.paths.ends]

    @property
    def degrees(self) -> Int[np.ndarray, "paths 2"]:
        """How many paths meet at each path's start and end."""
        return np.bincount(self.nodes.ravel())[self.nodes]

    def lengths(self) -> Float[np.ndarray, " paths"]:
        return self.paths.sum(norm(self.paths.steps(self.vertices.points[self.route])))

    def edges(self, kept: Flags) -> Edges:
        """The edges along the kept paths."""
        later = np.flatnonzero(kept[self.paths.owner] & (self.paths.rank > 0))
        return np.stack([self.route[later - 1], self.route[later]], axis=1)


def skeleton_graph(mask: Mask, runs: pixels.Runs) -> Graph:
    """The graph of the skeleton as thinning leaves it. The mask must not be empty; `runs` give its pieces."""
    skeleton = ops.skeletonize(tiles.pad_to_bucket(mask))
    rim = pixels.rim(mask)  # JAX thins the mask meanwhile.
    points = pixels.coordinates(np.asarray(skeleton))
    # The outline lies half a pixel beyond the rim, and the skeleton is on average a quarter off the centre.
    radii = rim.query(points, workers=files.THREADS if len(points) >= pixels.MANY_POINTS else 1)[0] + 0.75
    vertices = Vertices(points.astype(float), radii, runs.piece_at(points))
    return _follow(vertices, _neighbours(points, mask.shape[1]), np.arange(len(points)))


def simplify(graph: Graph) -> Graph:
    """Removes spurs, and joins the junctions that thinning made of one fork or crossing."""
    graph = _without_spurs(graph)
    is_link = (graph.degrees > 2).all(axis=1)
    local_width = np.maximum(graph.vertices.radii[graph.nodes].sum(axis=1), 3)
    graph = _contract(graph, is_link & (graph.lengths() < local_width))
    return _contract(graph, _is_overlap(graph))


def _neighbours(points: Int[np.ndarray, "n 2"], width: int) -> Edges:
    """The edges between neighbouring pixels, without those that only close a triangle or a square."""
    stride = width + 1
    flat = points @ [stride, 1]

    def neighbour(offset: int) -> Indices:
        found = np.minimum(np.searchsorted(flat, flat + offset), len(flat) - 1)
        return np.where(flat[found] == flat + offset, found, -1)

    east, west, south, south_east, south_west = map(neighbour, (1, -1, stride, stride + 1, stride - 1))
    south_east[(south >= 0) | (east >= 0)] = -1
    south_west[(south >= 0) | (west >= 0)] = -1
    east[(east >= 0) & (south >= 0) & (south[east] >= 0)] = -1
    others = np.concatenate([east, south, south_east, south_west])
    return np.stack([np.tile(np.arange(len(flat)), 4), others], axis=1)[others >= 0]


def _follow(vertices: Vertices, edges: Edges, needed: Indices) -> Graph:
    """Orders edges into paths, piece by piece. A `needed` vertex that has no edge becomes a path of no length."""
    count = len(vertices.points)
    dots = needed[np.bincount(edges.ravel(), minlength=count)[needed] == 0]
    if len(dots):
        vertices = Vertices(*(np.concatenate([field, field[dots]]) for field in vertices))
        vertices.points[count:, 1] += 1e-3  # This gives a dot a direction.
        edges = np.concatenate([edges, np.stack([dots, count + np.arange(len(dots))], axis=1)])
        count += len(dots)
    is_node = np.bincount(edges.ravel(), minlength=count) != 2
    component = pixels.components(edges, count)
    is_loop = np.bincount(component, is_node) == 0
    is_node[np.unique(component, return_index=True)[1][is_loop]] = True

    # With its own copy of the nodes at its ends, each path is a component. One search then walks along them all.
    at_node = is_node[edges]
    original = np.concatenate([np.arange(count), edges[at_node]])
    edges, root = edges.copy(), len(original)
    edges[at_node] = np.arange(count, root)
    path = pixels.components(edges, root)
    starts = count + np.unique(path[count:], return_index=True)[1]
    edges = np.concatenate([edges, np.stack([np.full(len(starts), root), starts], axis=1)])
    links = pixels.adjacency(edges, root + 1)
    order = csgraph.breadth_first_order(links, root, directed=False, return_predecessors=False)[1:]
    order = order[np.lexsort((path[order], vertices.piece[original[order]]))]
    return Graph(vertices, Paths.starting_at(np.diff(path[order], prepend=-1) != 0), original[order])


def _without_spurs(graph: Graph) -> Graph:
    """Removes side branches that are about as short as the line they leave is wide: they are bumps in its outline."""
    while True:
        nodes, degrees, lengths = graph.nodes, graph.degrees, graph.lengths()
        junction = nodes[np.arange(len(nodes)), degrees.argmax(axis=1)]
        is_branch = (degrees.min(axis=1) == 1) & (degrees.max(axis=1) > 2)
        is_spur = is_branch & (lengths < _LONGEST_SPUR * graph.vertices.radii[junction] + 0.5)
        # A blob has nothing but spurs, and the longest two are its centreline.
        in_blob = np.flatnonzero(is_spur & ~np.isin(junction, nodes[~is_spur]))
        in_blob = in_blob[np.lexsort((-lengths[in_blob], junction[in_blob]))]
        is_spur[in_blob[Paths.starting_at(np.diff(junction[in_blob], prepend=-1) != 0).rank < 2]] = False
        if not is_spur.any():
            return graph
        graph = _follow(graph.vertices, graph.edges(~is_spur), junction[is_spur])


def _contract(graph: Graph, links: Flags) -> Graph:
    """Replaces the junctions that these paths link by one at their centre."""
    if not links.any():
        return graph
    points, radii, piece = (field.copy() for field in graph.vertices)
    members, pairs = np.unique(graph.nodes[links], return_inverse=True)
    group = pixels.components(pairs, len(members))
    kept = members[np.unique(group, return_index=True)[1]]
    centres = np.stack([np.bincount(group, axis) for axis in points[members].T], axis=1) / np.bincount(group)[:, None]
    np.maximum.at(radii, kept[group], radii[members])
    points[kept] = centres
    renamed = np.arange(len(points))
    renamed[members] = kept[group]
    return _follow(Vertices(points, radii, piece), renamed[graph.edges(~links)], kept)


def arms(paths: Paths, points: Points, radii: Values, start: Float[np.ndarray, "paths 2"]) -> tuple[np.ndarray, ...]:
    """How each path leaves its two nodes, seen from the distance `start` on, where a junction no longer bends it.

    Returns:
        The directions (paths, 2, 2) and the half-widths (paths, 2).
    """
    start = np.minimum(start, paths.sum(norm(paths.steps(points)))[:, None] / 3)
    stop = start + np.maximum(4 * radii[paths.ends], 12)
    directions = unit(paths.inward(points, points, stop) - paths.inward(points, points, start))
    return directions, np.mean([paths.inward(points, radii, at) for at in np.linspace(start, stop, 4)[1:]], axis=0)


def forks(nodes: Int[np.ndarray, "paths 2"]) -> Int[np.ndarray, "forks 3"]:
    """The three path ends, as indices into `nodes.ravel()`, at each node where exactly three meet."""
    flat = nodes.ravel()
    order = np.argsort(flat, kind="stable")
    return order[np.bincount(flat)[flat[order]] == 3].reshape(-1, 3)


def _is_overlap(graph: Graph) -> Bool[np.ndarray, " paths"]:
    """Finds where two lines cross at a shallow angle, which thinning draws as two forks with a common stem."""
    points, radii = graph.vertices.points[graph.route], graph.vertices.radii[graph.route]
    nodes, ends = graph.nodes, graph.paths.ends
    directions, half_widths = arms(graph.paths, points, radii, 1.5 * radii[ends])
    trios = forks(nodes)
    other_arms = np.zeros((nodes.size, 2), int)
    for own in range(3):
        other_arms[trios[:, own]] = np.delete(trios, own, axis=1)
    stems = np.flatnonzero((graph.degrees == 3).all(axis=1) & (nodes[:, 0] != nodes[:, 1]))
    outer = other_arms.reshape(-1, 2, 2)[stems]  # The axes are the stem, its end, and the arm at that end.
    near, far = np.moveaxis(directions.reshape(-1, 2)[outer], 1, 0)

    along = unit(points[ends[stems, 1]] - points[ends[stems, 0]])[:, None]
    opens_outward = (dot(near, along) < 0).all(axis=1) & (dot(far, along) > 0).all(axis=1)
    straightness = np.maximum(*((-dot(near, partner)).min(axis=1) for partner in (far, far[:, ::-1])))
    # Lines of half-widths a and b that cross at an angle θ overlap along (a + b) / sin(θ / 2). On a pixel grid they
    # touch one pixel sooner.
    half_sine = (norm(near[:, 0] - near[:, 1]) + norm(far[:, 0] - far[:, 1])) / 4
    touching = half_widths.ravel()[outer].sum(axis=(1, 2)) / 2 + 1
    overlap = touching / np.maximum(half_sine, np.sin(_SHALLOWEST_CROSSING / 2))
    is_overlap = np.zeros(len(nodes), bool)
    is_overlap[stems] = opens_outward & (straightness > _STRAIGHT_ON) & (graph.lengths()[stems] < overlap)
    return is_overlap
