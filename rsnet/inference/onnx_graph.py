"""Builds ONNX graphs, and translates a traced network into one, so that no architecture is written twice."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend import core
from onnx import helper, numpy_helper

# The network is traced once with these primes as its height and width, in strides. Every other length is a
# product of small numbers, so a shape shows by its factors how it depends on the image's size.
_PRIMES = (10_007, 10_009)
_SAME = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "max": "Max",
    "lt": "Less",
    "gt": "Greater",
    "logistic": "Sigmoid",
}
_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call")
Value = str | np.ndarray


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._names: dict[tuple, str] = {}

    def __call__(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Adds a node and returns its output. An input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [name or f"node{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value: Any, name: str = "") -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        key = name, array.dtype, array.shape, array.tobytes()  # Flips share their weights.
        if key not in self._names:
            self._names[key] = name or f"constant{len(self.constants)}"
            self.constants.append(numpy_helper.from_array(array, self._names[key]))
        return self._names[key]

    def cast(self, value: Value, dtype: Any) -> str:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def translate(graph: Graph, network: Callable[[jax.Array], jax.Array], stride: int, images: str) -> str:
    """Adds `network`, applied to `images` of shape (1, h, w, 3) whose sides are multiples of `stride`."""
    sides = [graph("Div", graph("Shape", images, start=axis, end=axis + 1), stride) for axis in (1, 2)]

    def shape(traced: Sequence[int]) -> Value:
        lengths: Value = np.array(traced, np.int64)
        uses = [lengths % prime == 0 for prime in _PRIMES]  # type: ignore[str-format]
        lengths = lengths // np.prod(
            [np.where(used, prime, 1) for used, prime in zip(uses, _PRIMES, strict=True)], axis=0
        )
        for used, side in zip(uses, sides, strict=True):
            lengths = graph("Mul", lengths, graph("Where", used, side, 1))
        return lengths

    def run(traced: core.ClosedJaxpr, *arguments: Value) -> list[Value]:
        jaxpr = traced.jaxpr
        values = dict(
            zip((*jaxpr.constvars, *jaxpr.invars), (*map(np.asarray, traced.consts), *arguments), strict=True)
        )

        def read(variable: Any) -> Value:
            return np.asarray(variable.val, variable.aval.dtype) if hasattr(variable, "val") else values[variable]

        for equation in jaxpr.eqns:
            inputs, options = [read(variable) for variable in equation.invars], equation.params
            if equation.primitive.name in _CALLS:
                outputs = run(options.get("jaxpr") or options["call_jaxpr"], *inputs)
            else:
                outputs = [_operation(graph, equation, inputs, shape)]
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read(variable) for variable in jaxpr.outvars]

    example = jax.ShapeDtypeStruct((1, *(stride * prime for prime in _PRIMES), 3), np.float32)
    return str(run(jax.make_jaxpr(network)(example), images)[0])


def _operation(
    graph: Graph, equation: core.JaxprEqn, inputs: list[Value], shape: Callable[[Sequence[int]], Value]
) -> Value:
    name, options = equation.primitive.name, equation.params
    result: Any = equation.outvars[0].aval
    if name in _SAME:
        return graph(_SAME[name], *inputs)
    match name:
        case "reshape" | "squeeze":
            return graph("Reshape", inputs[0], shape(result.shape))
        case "broadcast_in_dim":
            kept = iter(equation.invars[0].aval.shape)  # type: ignore[attr-defined]
            aligned = [next(kept) if axis in options["broadcast_dimensions"] else 1 for axis in range(result.ndim)]
            return graph("Expand", graph("Reshape", inputs[0], shape(aligned)), shape(result.shape))
        case "slice":
            return graph(
                "Slice", inputs[0], np.array(options["start_indices"], np.int64), shape(options["limit_indices"])
            )
        case "transpose":
            return graph("Transpose", inputs[0], perm=options["permutation"])
        case "concatenate":
            return graph("Concat", *inputs, axis=options["dimension"])
        case "convert_element_type":
            return graph.cast(inputs[0], result.dtype)
        case "select_n":
            return graph("Where", inputs[0], inputs[2], inputs[1])
        case "rsqrt":
            return graph("Reciprocal", graph("Sqrt", inputs[0]))
        case "dot_general":
            return graph("MatMul", *inputs)
        case "conv_general_dilated":
            x, kernel = (
                graph("Transpose", inputs[0], perm=(0, 3, 1, 2)),
                graph("Transpose", inputs[1], perm=(3, 2, 0, 1)),
            )
            return graph(
                "Transpose",
                graph("Conv", x, kernel, pads=np.transpose(options["padding"]).ravel().tolist()),
                perm=(0, 2, 3, 1),
            )
    raise NotImplementedError(f"no ONNX form for {name}")
