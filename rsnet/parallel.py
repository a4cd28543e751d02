"""Shares work between devices and processes. No other module calls `pmap` or a collective."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jaxtyping import ArrayLike, Int, PyTree

from rsnet import cluster
from rsnet.errors import RsnetError

AXIS = "devices"
T = TypeVar("T")
join_cluster = cluster.join


def on_accelerator() -> bool:
    """Whether programs run on a GPU or a TPU."""
    return jax.default_backend() != "cpu"


def has_bf16_tensor_cores() -> bool:
    """Whether this is an NVIDIA GPU of the Ampere generation or later."""
    return _on_cuda() and float(jax.local_devices()[0].compute_capability) >= 8


def has_bfloat16() -> bool:
    """Whether the devices compute in bfloat16 natively. NVIDIA GPUs before the Ampere generation only emulate it."""
    return on_accelerator() and (not _on_cuda() or has_bf16_tensor_cores())


def _on_cuda() -> bool:
    return "cuda" in jax.local_devices()[0].client.platform_version.lower()


def device_count() -> int:
    """The number of devices, over all processes."""
    return jax.device_count()


def local_device_count() -> int:
    """The number of this process's devices."""
    return jax.local_device_count()


def describe_devices() -> str:
    """The number and kind of the devices, for logs."""
    return f"{jax.device_count()} × {jax.local_devices()[0].device_kind}"


def is_lead() -> bool:
    """Whether this is the one process that writes logs and results."""
    return jax.process_index() == 0


def has_peers() -> bool:
    """Whether the run has more than one process."""
    return jax.process_count() > 1


def process_share(items: Sequence[T]) -> Sequence[T]:
    """This process's part of `items`. Each item goes to exactly one process."""
    return items[jax.process_index() :: jax.process_count()]


def batch_slots(batch: int) -> Int[np.ndarray, "local_devices per_device"]:
    """The positions in the global batch that each local device fills."""
    devices = jax.device_count()
    if batch % devices:
        lower = batch // devices * devices
        sizes = " or ".join(str(size) for size in (lower, lower + devices) if size)
        raise RsnetError(f"a batch of {batch} does not divide over {devices} devices; set train.batch to {sizes}")
    return np.arange(batch).reshape(jax.process_count(), jax.local_device_count(), -1)[jax.process_index()]


@contextlib.contextmanager
def default_numerics(keep_x64: bool = False) -> Iterator[None]:
    """Gives this thread JAX's default types and broadcasting, whatever the caller's program has chosen for itself.

    With 64 bits, a seed would draw other numbers. They cannot be switched off within a caller's trace, which needs
    `keep_x64`.
    """
    with (
        jax.enable_x64(keep_x64 and jax.enable_x64.value),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def pmap(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.pmap` over the axis `AXIS`, with `default_numerics`."""
    return default_numerics()(jax.pmap(function, axis_name=AXIS, **options))


def bound_axis() -> str | None:
    """`AXIS` inside a `pmap` over several devices, and None anywhere else."""
    try:
        return AXIS if lax.axis_size(AXIS) > 1 else None
    except NameError:
        return None


def device_index() -> ArrayLike:
    """This device's number among all processes' devices inside `pmap`, and 0 outside it."""
    return lax.axis_index(AXIS) if bound_axis() else 0


def mean(tree: PyTree) -> PyTree:
    """The mean over devices inside `pmap`, and the tree itself outside it."""
    return lax.pmean(tree, AXIS) if bound_axis() else tree


def _local_mesh() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(jax.local_devices()), (AXIS,))


def shard(tree: PyTree) -> PyTree:
    """Places host arrays with a leading local-device axis on the devices, as `pmap` takes them."""
    return jax.device_put(tree, jax.NamedSharding(_local_mesh(), jax.P(AXIS)))


def on_local_devices(tree: PyTree) -> PyTree:
    """The same arrays on each local device, without a device axis."""
    return jax.device_put(tree, jax.NamedSharding(_local_mesh(), jax.P()))


def on_device(number: int) -> contextlib.AbstractContextManager[object]:
    """Makes this thread compute on one local device. Counting up from any number takes each device in turn."""
    return jax.default_device(jax.local_devices()[number % jax.local_device_count()])


def map_locally(function: Callable[[PyTree, PyTree], PyTree]) -> Callable[[PyTree, PyTree], PyTree]:
    """Compiles `function(weights, batch)` so that each local device takes a part of the batch's first axis.

    Other processes take no part. `weights` must come from `on_local_devices`. The result lands on the first device.
    """
    whole, split = jax.P(), jax.P(AXIS)
    sharded = jax.shard_map(function, mesh=_local_mesh(), in_specs=(whole, split), out_specs=split, check_vma=False)
    mapped = jax.jit(sharded)
    return lambda weights, batch: jax.device_put(mapped(weights, shard(batch)), jax.local_devices()[0])


def is_random_key(leaf: Any) -> bool:
    """Whether `leaf` is a typed random key, which NumPy cannot hold."""
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _map_arrays(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """Maps over a tree's leaves, with random keys taken as their raw data."""

    def apply(leaf: Any) -> Any:
        if is_random_key(leaf):
            return jax.random.wrap_key_data(function(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
        return function(leaf)

    return jax.tree.map(apply, tree)


def replicate(tree: PyTree) -> PyTree:
    """A copy on each local device."""
    return shard(_map_arrays(lambda leaf: np.broadcast_to(leaf, (jax.local_device_count(), *np.shape(leaf))), tree))


def unreplicate(tree: PyTree) -> PyTree:
    """The first local device's copy, on the host."""
    shards = jax.copy_to_host_async(jax.tree.map(lambda leaf: leaf.addressable_data(0), tree))
    # On a CPU, `asarray` gives a view of a buffer that the next step overwrites.
    return _map_arrays(lambda leaf: np.array(np.asarray(leaf)[0]), shards)


_maximum = pmap(lambda value: lax.pmax(value, AXIS))


def any_process(flag: bool) -> ArrayLike:
    """Whether `flag` is true in any process. All must call this. It waits only when `bool()` is taken of the result."""
    if not has_peers():
        return flag
    return _maximum(np.full(jax.local_device_count(), flag, np.int32)).addressable_data(0)


def gather(value: T) -> list[T]:
    """Every process's `value`, which must be picklable, in process order. All processes must call this."""
    if not has_peers():
        return [value]
    message = np.frombuffer(pickle.dumps(value), np.uint8)
    cluster.barrier()
    size = _padded_size(int(multihost_utils.process_allgather(np.int32(message.size)).max()))
    messages = multihost_utils.process_allgather(np.pad(message, (0, size - message.size)))
    return [pickle.loads(row.tobytes()) for row in messages]


def on_lead(action: Callable[[], T]) -> T:
    """Runs `action` on the lead process alone. Every process gets its result, or raises its `RsnetError`."""
    if not has_peers():
        return action()
    outcome: Any = None
    if is_lead():
        try:
            outcome = action()
        except RsnetError as error:
            outcome = error
    # The others send nothing back. A gather would hold a copy of a restored checkpoint for each of them.
    message = np.frombuffer(pickle.dumps(outcome), np.uint8)
    cluster.barrier()
    size = _padded_size(int(multihost_utils.broadcast_one_to_all(np.int32(message.size))))
    words = np.pad(message, (0, size - message.size)).view(np.uint32)  # The broadcast is a sum, which widens bytes.
    outcome = pickle.loads(multihost_utils.broadcast_one_to_all(words).tobytes())
    if isinstance(outcome, RsnetError):
        raise outcome
    return outcome


def _padded_size(size: int) -> int:
    """Each size of message compiles, so there are only a few. Unpickling ignores the padding."""
    return 1 << max(size, 1000).bit_length()
