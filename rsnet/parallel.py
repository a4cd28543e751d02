"""The only module that knows about `pmap`, devices and processes."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jaxtyping import Int, PyTree

from rsnet.errors import RsnetError

AXIS = "devices"
T = TypeVar("T")


def join_cluster(coordinator: str = "", processes: int | None = None, process: int | None = None) -> None:
    """Joins a multi-host run. Without a coordinator, JAX reads the cluster from Slurm, Open MPI or Cloud TPU."""
    explicit = {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator,
        "num_processes": processes,
        "process_id": process,
        "cluster_detection_method": "deactivate",
    }
    try:
        jax.distributed.initialize(**(explicit if coordinator else {}))  # type: ignore[arg-type]
    except ValueError as error:
        raise RsnetError(f"cannot join a cluster ({error}); give --coordinator, --processes and --process") from error


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def has_bf16_tensor_cores() -> bool:
    """Whether this is an NVIDIA GPU of the Ampere generation or later."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version.lower() and float(device.compute_capability) >= 8


def device_count() -> int:
    return jax.device_count()


def describe_devices() -> str:
    return f"{jax.device_count()} × {jax.local_devices()[0].device_kind}"


def is_lead() -> bool:
    """Whether this is the one process that writes logs and results."""
    return jax.process_index() == 0


def has_peers() -> bool:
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


def pmap(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return jax.pmap(function, axis_name=AXIS, **options)


def mean(tree: PyTree) -> PyTree:
    """The mean over devices inside `pmap`, and the tree itself outside it."""
    try:
        devices = lax.axis_size(AXIS)
    except NameError:
        return tree
    return lax.pmean(tree, AXIS) if devices > 1 else tree


def shard(tree: PyTree) -> PyTree:
    """Places host arrays with a leading local-device axis on the devices, as `pmap` takes them."""
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (AXIS,))
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P(AXIS)))


def replicate(tree: PyTree) -> PyTree:
    """A copy on each local device."""
    return shard(jax.tree.map(lambda leaf: np.broadcast_to(leaf, (jax.local_device_count(), *np.shape(leaf))), tree))


def unreplicate(tree: PyTree) -> PyTree:
    """The first local device's copy, on the host."""
    copies = jax.device_get(jax.tree.map(lambda leaf: leaf.addressable_data(0), tree))
    # On a CPU these are views of buffers that the next step overwrites.
    return jax.tree.map(lambda copy: np.array(copy[0]), copies)


def gather(value: T) -> list[T]:
    """Every process's `value`, in process order. All processes must call this."""
    if not has_peers():
        return [value]
    message = np.frombuffer(pickle.dumps(value), np.uint8)
    lengths = multihost_utils.process_allgather(np.int32(message.size))
    messages = multihost_utils.process_allgather(np.pad(message, (0, lengths.max() - message.size)))
    return [pickle.loads(row[:length].tobytes()) for row, length in zip(messages, lengths, strict=True)]


def on_lead(action: Callable[[], T]) -> T:
    """Runs `action` on the lead process alone. Every process gets its result, or its error."""
    outcome: T | RsnetError | None = None
    if is_lead():
        try:
            outcome = action()
        except RsnetError as error:
            outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, RsnetError):
        raise outcome
    return outcome  # type: ignore[return-value]
