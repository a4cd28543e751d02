"""A model as ONNX: from a photo of any size to probabilities and a mask, with its preprocessing inside.

Between the steps, images are (1, channels, h, w) float32, as ONNX's resizing expects.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np
import onnx
import onnxruntime
from jaxtyping import Array
from onnx import helper

from rsnet import parallel
from rsnet.errors import RsnetError
from rsnet.inference.model import Model
from rsnet.inference.onnx_graph import Graph, tensor_type
from rsnet.inference.onnx_translation import Translator, flip
from rsnet.inference.tiled import FLIPS
from rsnet.ops.tiles import QUANTUM
from rsnet.pipeline import contrast
from rsnet.pipeline.preprocessing import BRIGHTNESS_UNIT, DARKEST, FIXED_MEAN, FIXED_UNIT, INSIDE_FROM, Preprocessing
from rsnet.runtime import files

_SIDES = np.array([2, 3])
_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_LIT_FROM = 0.3  # Without a given field of view, it is the pixels brighter than this share of the mean.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1  # Shares of the largest logit, for networks in float32 and in 16 bits.


@parallel.default_numerics()
def to_onnx(model: Model) -> onnx.ModelProto:
    """The model as a graph with the inputs `image` and (optionally) `fov`, and the outputs `probability` and `mask`.

    Raises:
        RsnetError: If the network holds something without a translation, or if its translation differs from JAX.
    """
    _check_network(model)
    g, settings, classes = Graph(), model.spec.preprocessing, model.spec.architecture.num_classes
    photo = g("Unsqueeze", g.transpose(g.cast("image", np.float32), (2, 0, 1)), [0])
    native = g("Shape", photo, start=2)
    pixels = photo
    inside = region = _region(g, photo, settings)
    scaled = _scaled_size(g, native, region, settings)
    if scaled is not None:
        for size in (scaled, native) if settings.blur else (scaled,):
            pixels = g("Floor", g("Add", _resize(g, pixels, size), 0.5))
        if not settings.blur:
            inside = g.cast(g("Greater", _resize(g, region, scaled), INSIDE_FROM), np.float32)

    working = g("Shape", pixels, start=2)
    # All four axes are listed, because runtimes up to 1.30 mis-optimise a `Pad` that names only some.
    padding = g("Concat", [0] * 6, g("Mod", g("Neg", working), QUANTUM), axis=0)
    pixels, inside = (g("Pad", values, padding) for values in (pixels, inside))
    translator = _translator(g, pixels)
    probability = _mean_probability(translator, model, _standardise(translator, pixels, inside, settings))
    probability = g("Slice", probability, [0, 0], working, _SIDES)
    if scaled is not None and not settings.blur:
        probability = _resize(g, probability, native, settings.grow_back == "mask")
    channels_last = g.transpose(g("Mul", probability, region), _TO_CHANNELS_LAST)
    probability = g("Squeeze", channels_last, [0, 3] if classes == 1 else [0], name="probability")
    g("GreaterOrEqual", probability, model.threshold, name="mask")

    def tensor(name: str, dtype: str, *depth: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, tensor_type(dtype), ["height", "width", *depth])

    fov = helper.make_value_info("fov", helper.make_optional_type_proto(tensor("fov", "bool").type))
    depth = [classes] if classes > 1 else []
    result = g.to_model(
        [tensor("image", f"uint{settings.bits}", settings.channels), fov],
        [tensor("probability", "float32", *depth), tensor("mask", "bool", *depth)],
    )
    header = files.stamp("onnx", {"threshold": model.threshold, "design": model.spec.to_json()})
    helper.set_model_props(result, {"rsnet": files.to_json(header)})
    return result


def _translator(g: Graph, images: str) -> Translator:
    """A translator for functions that `_trace` has traced, on images of this padded size."""
    lengths = (g("Div", g("Shape", images, start=axis, end=axis + 1), QUANTUM) for axis in _SIDES)
    return Translator(g, dict(zip("hw", lengths, strict=True)))


def _trace(function: Callable[..., Array], *channels: int) -> jax.extend.core.ClosedJaxpr:
    """Traces a function of images (1, h, w, channels), whose sides are unknown multiples of `QUANTUM`."""
    sides = [QUANTUM * symbol for symbol in jax.export.symbolic_shape("h, w")]
    return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((1, *sides, count), np.float32) for count in channels))


def _apply(translator: Translator, traced: jax.extend.core.ClosedJaxpr, *images: str) -> str:
    """Adds a traced function, which has its channels last, to a graph that has them first."""
    g = translator.graph
    (output,) = translator.run(traced, *(g.transpose(image, _TO_CHANNELS_LAST) for image in images))
    return g("Transpose", output, perm=_TO_CHANNELS_FIRST)


def _trace_network(model: Model, member: int) -> jax.extend.core.ClosedJaxpr:
    architecture = model.spec.architecture
    variables = jax.device_put(model.members[member])
    return _trace(functools.partial(architecture.logits, variables, fused=False), architecture.channels)


def _check_network(model: Model) -> None:
    """Runs the translated network beside JAX's, on an image whose sides differ."""
    g, architecture = Graph(), model.spec.architecture
    refusal = f"{architecture.name} cannot be exported to ONNX, though it can be to a .rsnet bundle"
    images = np.random.default_rng(0).standard_normal((1, architecture.channels, QUANTUM, 2 * QUANTUM), np.float32)
    with jax.default_matmul_precision("highest"):
        network = jax.jit(functools.partial(architecture.logits, fused=False))
        expected = np.transpose(network(model.members[0], images.transpose(_TO_CHANNELS_LAST)), _TO_CHANNELS_FIRST)
    translator = _translator(g, "images")
    try:
        g("Identity", _apply(translator, _trace_network(model, 0), "images"), name="logits")
        ends = [
            helper.make_tensor_value_info(name, tensor_type("float32"), [None] * 4) for name in ("images", "logits")
        ]
        graph = g.to_model(ends[:1], ends[1:]).SerializeToString()
        (found,) = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"]).run(None, {"images": images})
    except NotImplementedError as error:
        raise RsnetError(f"{refusal}: there is no translation for {error}") from error
    except Exception as error:  # Tracing runs the user's code, and ONNX Runtime's errors have no common base.
        reason = str(error).strip().partition("\n")[0]
        raise RsnetError(
            f"{refusal}: it fails for images of unknown size ({type(error).__name__}: {reason})"
        ) from error
    tolerance = (_HALF_TOLERANCE if translator.met_half_precision else _TOLERANCE) * np.abs(expected).max()
    if found.shape != expected.shape or not np.allclose(found, expected, rtol=0, atol=tolerance):
        raise RsnetError(f"{refusal}: the translation gives other logits than JAX does")


def _region(g: Graph, photo: str, settings: Preprocessing) -> str:
    """The `fov` input as 0 or 1. By default it is the lit part of a fundus photo, and all of any other."""
    brightness = g("Squeeze", g("ReduceMax", photo, [1]), [0, 1])
    level = g("Mul", g("ReduceMean", brightness), _LIT_FROM) if settings.fundus else -1.0
    return g("Unsqueeze", g.cast(g.optional("fov", g("Greater", brightness, level), bool), np.float32), [0, 1])


def _scaled_size(g: Graph, native: str, region: str, settings: Preprocessing) -> str | None:
    """As `Preprocessing.scaled_size`, or None if photos are never resized."""
    if settings.size:
        return g.constant(settings.size)
    if settings.scale == 1 and not settings.diameter:
        return None
    scale = g.constant(float(settings.scale))
    if settings.diameter:
        spans = []
        for axis in _SIDES:
            lit = g("Reshape", g("ReduceMax", region, [axis]), [-1])
            first, last = (g("ArgMax", lit, select_last_index=is_last) for is_last in (0, 1))
            spans.append(g.cast(g("Add", g("Sub", last, first), 1), np.float32))
        diameter, largest = g("Max", *spans), settings.max_diameter or settings.diameter
        scale = g("Div", g("Min", g("Max", diameter, float(settings.diameter)), float(largest)), diameter)
    return g.cast(g("Max", g("Round", g("Mul", g.cast(native, np.float32), scale)), 1.0), np.int64)


def _resize(g: Graph, values: str, size: str, nearest: bool = False) -> str:
    sizes = g("Concat", g("Shape", values, end=2), size, axis=0)
    if nearest:
        return g("Resize", values, "", "", sizes, mode="nearest", nearest_mode="round_prefer_ceil")
    return g("Resize", values, "", "", sizes, mode="linear", antialias=1, exclude_outside=1)


def _standardise(translator: Translator, pixels: str, inside: str, settings: Preprocessing) -> str:
    """The network's input, from the photo's stored values."""
    g, white = translator.graph, 2.0**settings.bits - 1
    if settings.contrast == "local":
        traced = _trace(lambda x, region: contrast.standardise(x[0] / white, region[0])[None], settings.channels, 1)
        return _apply(translator, traced, pixels, inside)

    if settings.contrast == "fixed":
        return g("Mul", g("Div", g("Sub", pixels, FIXED_MEAN * white / 255), FIXED_UNIT * white / 255), inside)

    def total(values: str) -> str:
        # Row by row, which keeps a float32 sum of millions of pixels accurate.
        return g("ReduceSum", g("ReduceSum", values, [3]), [2])

    def mean(values: str) -> str:
        return g("Div", total(g("Mul", values, inside)), g("Max", total(inside), 1.0))

    centred = g("Sub", pixels, mean(pixels))
    if settings.contrast == "brightness":
        unit = g("Mul", g("Add", mean(pixels), DARKEST * white / 255), BRIGHTNESS_UNIT)
    else:
        unit = g("Sqrt", g("Max", mean(g("Mul", centred, centred)), 1.0))
    return g("Mul", g("Div", centred, unit), inside)


def _mean_probability(translator: Translator, model: Model, images: str) -> str:
    """The mean over an ensemble's members, and over flips."""
    g, answers = translator.graph, []
    for member in range(len(model.members)):
        traced = _trace_network(model, member)
        for is_flipped in FLIPS if model.flips else FLIPS[:1]:
            axes = _SIDES[list(is_flipped)]
            logits = _apply(translator, traced, str(flip(g, images, axes)))
            answers.append(flip(g, g("Sigmoid", logits), axes))
    return g("Mean", *answers)
