"""The adaptive directional random walk that lengthens a crack's skeleton."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from cracks.growth import tips
from rsnet.ops import bits
from rsnet.ops.bits import Words
from rsnet.ops.fusion import stored
from rsnet.ops.skeleton import thin_words

TIPS, BRANCHES, STEPS = 16, 8, 256  # In a large photo, walks get more steps.
_PULL = 0.15  # Toward the first heading, per step.
_PERSISTENCE = 0.3  # Of the turning rate.
_WIDEST_TURN = 1.3  # From the first heading, in radians, so that a walk never turns back on itself.
_SLOW, _SLOW_SHARE = 6, 1.1  # How many times as long the wide bends are, and how strong.
_NOISE_PER_BEND = 1.6  # Makes walks as tortuous as DeepCrack's training skeletons.
_BRANCH_DELAY = 220  # Steps that tips get ahead of each further branch.


class Paths(NamedTuple):
    points: Int[Array, "walkers steps 2"]
    is_walked: Bool[Array, "walkers steps"]


@jax.jit
def walk(
    key: PRNGKeyArray,
    mask: Bool[Array, "h w"],
    size: Int[Array, " 2"],
    gap: Float[Array, ""],
    half_thickness: Float[Array, ""],
    surface: Bool[Array, "h w"] | None = None,
    widened: Float[Array, ""] | None = None,
) -> Paths:
    """8-connected paths from the crack's tips and sides that add about `gap` pixels to its skeleton.

    `size` is the image's size within a padded `mask`. A walk ends at the border, on leaving the `surface` or on
    meeting a crack; its share of the gap then goes to the others. `widened` is the half-thickness that the crack will
    be given, if that is not its present one.
    """
    tip_key, side_key, turn_key, noise_key, share_key = jax.random.split(key, 5)
    crack = bits.pack(mask)
    raw = thin_words(crack)
    skeleton = tips.prune(raw)
    skeleton = jnp.where(bits.count(skeleton) > 0, skeleton, raw)  # A crack no longer than a spur still grows.
    ends = tips.ends(skeleton)
    # Evenly spaced ranks pick distinct tips, and all of them if there is room.
    spacing = jnp.maximum(bits.count(ends) / TIPS, 1)
    free = tips.pick(ends, ((jnp.arange(TIPS) + 0.999 * jax.random.uniform(tip_key)) * spacing).astype(int))
    sides = tips.pick(skeleton, jax.random.randint(side_key, (BRANCHES,), 0, bits.count(skeleton)))
    starts, is_real = (jnp.concatenate(parts) for parts in zip(free, sides, strict=True))
    is_branch = jnp.arange(TIPS + BRANCHES) >= TIPS

    margin = tips.border_margin(half_thickness)
    is_real &= is_branch | ((starts >= margin) & (starts < size - margin)).all(axis=1)
    is_real &= is_branch | ~_has_earlier_twin(starts, 2 * tips.SPUR_LENGTH)
    headings, bends = tips.orient_all(skeleton, starts)
    turn = jax.random.uniform(turn_key, headings.shape, minval=-1)
    headings += is_branch * jnp.sign(turn) * (0.6 + 0.7 * jnp.abs(turn))
    noise = _NOISE_PER_BEND * jnp.clip(bends[TIPS:].mean(), 0.15, 0.3) * 3**0.5
    steps = max(STEPS, max(mask.shape) // 2)
    kicks = noise * jax.random.uniform(noise_key, (TIPS + BRANCHES, steps), minval=-1)
    barred = jnp.zeros_like(crack) if surface is None else bits.pack(~surface) & ~crack
    points, is_open, is_new = jax.vmap(_wander, (None, None, None, 0, 0, 0))(
        crack, barred, size, starts, headings, kicks
    )

    room = (is_new & is_open & is_real[:, None]).sum(axis=1)
    pace = jax.random.uniform(share_key, room.shape, minval=0.3)
    # The wider a real crack is, the fewer branches it has.
    shortest = 12 + 3.5 * (half_thickness if widened is None else widened) ** 2
    lengths = _share_out(gap, room, pace, is_branch, steps, shortest)
    added = is_new.cumsum(axis=1) - is_new
    return Paths(points, is_open & (added < lengths[:, None]))


def _has_earlier_twin(points: Int[Array, "n 2"], distance: int) -> Bool[Array, " n"]:
    """Thinning forks a blunt end into two tips, which should grow as one."""
    return jnp.tril(jnp.abs(points[:, None] - points).max(axis=2) < distance, -1).any(axis=1)


def deviations(kicks: Float[Array, " steps"]) -> Float[Array, " steps"]:
    """The angle by which a walker departs from its first heading at each step, given a random kick per step."""

    def turn(carry: tuple[Array, Array], kick: Array) -> tuple[tuple[Array, Array], Array]:
        deviation, rate = carry
        rate = _PERSISTENCE * rate + (1 - _PERSISTENCE) * kick
        deviation = jnp.clip((1 - _PULL) * deviation + rate, -_WIDEST_TURN, _WIDEST_TURN)
        return (deviation, rate), deviation

    return lax.scan(turn, (jnp.zeros(()), jnp.zeros(())), kicks, unroll=8)[1]


def _wander(
    crack: Words,
    barred: Words,
    size: Int[Array, " 2"],
    start: Int[Array, " 2"],
    heading: Array,
    kicks: Float[Array, " steps"],
) -> tuple[Int[Array, "steps 2"], Bool[Array, " steps"], Bool[Array, " steps"]]:
    """One walker's whole path, which steps it could take, and which lie outside the crack."""
    # A crack winds at every scale. The same kicks, read backwards and slowly, give its wide bends.
    slow = deviations(kicks[::-1][: len(kicks) // _SLOW + 1]).repeat(_SLOW)[: len(kicks)]
    angles = heading + jnp.clip(deviations(kicks) + _SLOW_SHARE * slow, -_WIDEST_TURN, _WIDEST_TURN)
    down, across = jnp.cos(angles), jnp.sin(angles)
    # One pixel along the major axis per step, in fixed point so that rounding can never skip a pixel.
    major = jnp.maximum(jnp.abs(down), jnp.abs(across))
    travelled = [jnp.round(1024 * move / major).astype(int).cumsum() for move in (down, across)]
    points = stored(lambda parts: start + ((jnp.stack(parts, axis=1) + 512) >> 10), travelled)
    is_new = ~tips.is_set(crack, *points.T)
    is_blocked = ((points < 0) | (points >= size)).any(axis=1) | (~is_new & (is_new.cumsum() > 3))
    is_blocked |= tips.is_set(barred, *points.T)
    return points, is_blocked.cumsum() == 0, is_new


def _share_out(
    gap: Array,
    room: Int[Array, " n"],
    pace: Float[Array, " n"],
    is_branch: Bool[Array, " n"],
    steps: int,
    shortest: Array,
) -> Array:
    """All walkers advance at their own pace, branches starting late, until together they have closed the gap.

    A branch under `shortest` pixels is left out, so that the gap goes to a few long ones, as in real wide cracks.
    """
    delay = _BRANCH_DELAY * steps / STEPS
    time = jnp.linspace(0, 1, 256)[:, None] ** 1.5 * (steps / 0.3 + BRANCHES * delay)
    # The branches with the most room go first, so that few of them close the gap.
    turn = is_branch * (1 + jnp.where(is_branch, -room, 1).argsort().argsort())
    lengths = jnp.clip((time - turn * delay) * pace, 0, room).astype(int)
    lengths = jnp.where(is_branch & (lengths < shortest), 0, lengths)
    return lengths[jnp.abs(lengths.sum(axis=1) - gap).argmin()]


def draw(paths: Paths, shape: tuple[int, ...]) -> Float[Array, "h w"]:
    """For each pixel of a path, the share of that walk that was done on reaching it. All other pixels are 0."""
    rows = jnp.where(paths.is_walked, paths.points[..., 0], shape[0])
    done = paths.is_walked.cumsum(axis=1) / jnp.maximum(paths.is_walked.sum(axis=1, keepdims=True), 1)
    return jnp.zeros(shape).at[rows, paths.points[..., 1]].max(done, mode="drop")
