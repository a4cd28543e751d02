"""Distillation (Hinton, Vinyals and Dean, 2015): a trained model's probabilities join the labels of each batch."""

import contextlib
import functools
from collections.abc import Generator

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from rsnet import parallel
from rsnet.errors import RsnetError
from rsnet.inference.model import Model
from rsnet.inference.spec import ModelSpec
from rsnet.models import Architecture
from rsnet.pipeline.augment import Crop


def check(teacher: ModelSpec, student: ModelSpec) -> None:
    """The teacher is shown the student's own crops, so both must read pixels and name classes alike."""
    taught, learnt = (
        {"classes": spec.classes if len(spec.classes) > 1 else "one"}
        | {name: getattr(spec.preprocessing, name) for name in ("contrast", "channels", "bits")}
        for spec in (teacher, student)
    )
    if changes := [f"{name} {taught[name]}, not {learnt[name]}" for name in taught if taught[name] != learnt[name]]:
        raise RsnetError(f"train.teacher sees the same crops as its student, but has {'; '.join(changes)}")


def with_soft_labels(batches: Generator[Crop], teacher: Model, share: float) -> Generator[Crop]:
    """Moves each label towards the teacher's probabilities, by `share` of the way. An ensemble gives its mean."""
    members = parallel.replicate(teacher.members)
    with contextlib.closing(batches):
        for batch in batches:
            yield _soften(teacher.spec.architecture, share, members, batch)


@functools.partial(parallel.pmap, static_broadcasted_argnums=(0, 1))
def _soften(architecture: Architecture, share: float, members: list[PyTree], batch: Crop) -> Crop:
    images = jax.lax.collapse(batch.image, 0, 2)  # A batch has the axes (step, slot).
    probabilities = jnp.stack([jax.nn.sigmoid(architecture.logits(member, images)) for member in members]).mean(axis=0)
    label = (1 - share) * batch.label + share * probabilities.reshape(batch.label.shape)
    return batch._replace(label=label.astype(batch.label.dtype))
