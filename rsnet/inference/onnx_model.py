"""A model as ONNX: from an 8-bit photo of any size to probabilities and a mask."""

import functools
import json

import jax
import numpy as np
import onnx
from onnx import TensorProto, helper

from rsnet.inference.model import FLIPS, Model
from rsnet.inference.onnx_graph import Graph, translate
from rsnet.ops.tiles import QUANTUM
from rsnet.pipeline.preprocessing import BRIGHTNESS_UNIT, DARKEST, INSIDE_FROM, Preprocessing
from rsnet.runtime import files

_OPSET, _IR_VERSION = 18, 9
_SIDES = np.array([2, 3])


def to_onnx(model: Model) -> onnx.ModelProto:
    g, settings = Graph(), model.spec.preprocessing
    photo = g("Unsqueeze", g("Transpose", g.cast("image", np.float32), perm=(2, 0, 1)), [0])
    native = g("Shape", photo, start=2)
    region = _region(g, photo, settings)
    scaled = _scaled_size(g, native, region, settings)
    pixels, inside = photo, region
    if scaled is not None:
        pixels = g("Floor", g("Add", _resize(g, photo, scaled), 0.5))
        if settings.blur:
            pixels = g("Floor", g("Add", _resize(g, pixels, native), 0.5))
        else:
            inside = g.cast(g("Greater", _resize(g, region, scaled), INSIDE_FROM), np.float32)

    def mean_inside(values: str) -> str:
        return g("Div", _sum_over_image(g, g("Mul", values, inside)), g("Max", _sum_over_image(g, inside), 1.0))

    centred = g("Sub", pixels, mean_inside(pixels))
    if settings.contrast == "brightness":
        unit = g("Mul", g("Add", mean_inside(pixels), DARKEST), BRIGHTNESS_UNIT)
    else:
        unit = g("Sqrt", g("Max", mean_inside(g("Mul", centred, centred)), 1.0))
    x = g("Mul", g("Div", centred, unit), inside)
    size = g("Shape", x, start=2)
    x = g("Pad", x, g("Concat", [0, 0], g("Mod", g("Neg", size), QUANTUM), axis=0), "", _SIDES)
    probability = g("Slice", _average(g, model, x), [0, 0], size, _SIDES)
    if scaled is not None and not settings.blur:
        probability = _resize(g, probability, native)
    g(
        "GreaterOrEqual",
        g("Squeeze", g("Mul", probability, region), [0, 1], name="probability"),
        model.threshold,
        name="mask",
    )

    describe, sides = helper.make_tensor_value_info, ["height", "width"]
    inputs = [describe("image", TensorProto.UINT8, [*sides, 3]), describe("fov", TensorProto.BOOL, [None, None])]
    outputs = [describe("probability", TensorProto.FLOAT, sides), describe("mask", TensorProto.BOOL, sides)]
    graph = helper.make_graph(g.nodes, "rsnet", inputs, outputs, g.constants)
    result = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    header = files.stamp("onnx", {"threshold": model.threshold, "design": model.spec.to_json()})
    helper.set_model_props(result, {"rsnet": json.dumps(header)})
    return result


def _sum_over_image(g: Graph, values: str) -> str:
    """Row by row, which keeps a float32 sum of millions of pixels accurate."""
    return g("ReduceSum", g("ReduceSum", values, [3]), [2])


def _region(g: Graph, photo: str, settings: Preprocessing) -> str:
    """The optional `fov` input. Its default is empty, which stands for the lit part of a fundus photo, or else all."""
    given = g.cast(g.constant(np.zeros((1, 1), bool), "fov"), np.float32)
    brightness = g("ReduceMax", photo, [1])
    level = g("Mul", g("ReduceMean", brightness), 0.3) if settings.fundus else -1.0
    fallback = g.cast(g("Greater", brightness, level), np.float32)
    return g("Add", given, g("Mul", fallback, g("Sub", 1.0, g("ReduceMax", given))))


def _scaled_size(g: Graph, native: str, region: str, settings: Preprocessing) -> str | None:
    if settings.size:
        return g.constant(settings.size)
    if settings.scale == 1 and not settings.diameter:
        return None
    scale: str | float = settings.scale
    if settings.diameter:
        spans = []
        for axis in (2, 3):
            lit = g("Reshape", g("ReduceMax", region, [axis]), [-1])
            first, last = (g("ArgMax", lit, select_last_index=is_last) for is_last in (0, 1))
            spans.append(g("Add", g("Sub", last, first), 1))
        scale = g("Div", float(settings.diameter), g.cast(g("Max", *spans), np.float32))
    return g("Max", g.cast(g("Round", g("Mul", g.cast(native, np.float32), scale)), np.int64), 1)


def _resize(g: Graph, values: str, size: str) -> str:
    sizes = g("Concat", g("Shape", values, end=2), size, axis=0)
    return g("Resize", values, "", "", sizes, mode="linear", antialias=1, exclude_outside=1)


def _average(g: Graph, model: Model, x: str) -> str:
    """The mean probability over members and flips."""
    architecture, flips = model.spec.architecture, FLIPS if model.flips else FLIPS[:1]

    def flip(values: str, axes: tuple[bool, bool]) -> str:
        chosen = _SIDES[list(axes)]
        return (
            g("Slice", values, *(np.full(len(chosen), at) for at in (-1, -(2**62))), chosen, np.full(len(chosen), -1))
            if any(axes)
            else values
        )

    def logits(variables: dict, images: jax.Array) -> jax.Array:
        return architecture.logits(variables, images)

    answers = []
    for variables in jax.device_get(model.members):
        for axes in flips:
            images = g("Transpose", flip(x, axes), perm=(0, 2, 3, 1))
            output = translate(g, functools.partial(logits, variables), architecture.stride, images)
            answers.append(flip(g("Sigmoid", g("Transpose", output, perm=(0, 3, 1, 2))), axes))
    return g("Mean", *answers)
