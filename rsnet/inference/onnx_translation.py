"""Translates a traced JAX function into ONNX, so that no network is written twice.

The function is traced once, with symbols for its images' height and width. A primitive is translated with all of its
options, or refused with `NotImplementedError`.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from rsnet.inference.onnx_graph import Graph, Value

# Primitives that are one ONNX operator with the same inputs.
_ELEMENTWISE = {
    **{name: name.title() for name in ("abs", "add", "ceil", "cos", "div", "erf", "exp", "floor", "log", "max")},
    **{name: name.title() for name in ("min", "mul", "neg", "pow", "sign", "sin", "sqrt", "sub", "tanh")},
    **{"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"},
    "logistic": "Sigmoid",
}
_LOGICAL = {"and": "And", "not": "Not", "or": "Or", "xor": "Xor"}
_REDUCTIONS = {f"reduce_{name}": f"Reduce{name.title()}" for name in ("max", "min", "prod", "sum")}
_IDENTITIES = "copy", "name", "optimization_barrier", "sharding_constraint", "stop_gradient", "xla_metadata_value"
_CALLS = "checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"


class Translator:
    """Adds traced functions to a graph.

    Args:
        graph: Receives the nodes.
        symbols: For each symbol in the traced shapes, the name of a tensor that holds its value, as one int64.
    """

    def __init__(self, graph: Graph, symbols: Mapping[str, str]) -> None:
        self.graph, self.symbols = graph, symbols
        self.met_half_precision = False  # The graph computes in float32, so it then differs more from JAX.

    def run(self, traced: Any, *arguments: Value) -> list[Value]:
        """Applies a jaxpr to its flattened arguments, and returns its flattened results."""
        jaxpr, constants = (traced.jaxpr, traced.consts) if hasattr(traced, "consts") else (traced, ())
        given = *map(np.asarray, constants), *arguments
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

        def read(variable: Any) -> Value:
            return np.asarray(variable.val, variable.aval.dtype) if _is_literal(variable) else values[variable]

        for equation in _live_equations(jaxpr):
            outputs = self._equation(equation, [read(variable) for variable in equation.invars])
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read(variable) for variable in jaxpr.outvars]

    def _equation(self, equation: Any, inputs: list[Value]) -> Sequence[Value]:
        name, options = equation.primitive.name, equation.params
        shapes, result = [variable.aval.shape for variable in equation.invars], equation.outvars[0].aval
        self.met_half_precision |= result.dtype in (np.float16, jax.dtypes.bfloat16)
        if name in _IDENTITIES:
            return inputs
        if name in _CALLS:
            return self.run(options.get("jaxpr") or options["call_jaxpr"], *inputs)
        if name == "split":
            edges = itertools.pairwise(itertools.accumulate(options["sizes"], initial=0))
            return [self._slice(inputs[0], [first], [last], [options["axis"]]) for first, last in edges]
        if name == "unstack":
            return [self.graph("Gather", inputs[0], i, axis=options["axis"]) for i in range(len(equation.outvars))]
        for translate in self._arithmetic, self._rearrangement, self._reduction:
            if (output := translate(name, inputs, shapes, result, options)) is not None:
                return [output]
        raise NotImplementedError(f"the operation {name}")

    def _arithmetic(self, name: str, inputs: list, _shapes: list, result: Any, options: dict) -> Value | None:
        g, x = self.graph, inputs[0] if inputs else None
        if name in _ELEMENTWISE:
            return g(_ELEMENTWISE[name], *inputs)
        if name in _LOGICAL and result.dtype == bool:
            return g(_LOGICAL[name], *inputs)
        match name:
            case "convert_element_type":
                return g.cast(inputs[0], result.dtype)
            case "ne":
                return g("Not", g("Equal", *inputs))
            case "square":
                return g("Mul", x, x)
            case "integer_pow":
                return g("Pow", x, np.asarray(options["y"], result.dtype))
            case "rsqrt":
                return g("Reciprocal", g("Sqrt", x))
            case "log1p":
                return g("Log", g("Add", x, 1.0))
            case "expm1":
                return g("Sub", g("Exp", x), 1.0)
            case "erfc":
                return g("Sub", 1.0, g("Erf", x))
            case "rem":
                return g("Mod", *inputs, fmod=1)
            case "round" if options["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
                return g("Round", x)
            case "is_finite":
                return g("Less", g("Abs", x), math.inf)
            case "clamp":
                return g("Min", g("Max", inputs[1], inputs[0]), inputs[2])
            case "select_n" if len(inputs) == 3:
                # Older runtimes have `Where` only for floats and wide integers.
                wide = np.int64 if result.dtype.kind in "biu" else np.float32
                chosen = g("Where", g.cast(inputs[0], bool), g.cast(inputs[2], wide), g.cast(inputs[1], wide))
                return g.cast(chosen, result.dtype)
        return None

    def _rearrangement(self, name: str, inputs: list, shapes: list, result: Any, options: dict) -> Value | None:
        g, x, axes = self.graph, inputs[0] if inputs else "", range(result.ndim)
        match name:
            case "reshape" | "squeeze" if name == "squeeze" or options["dimensions"] is None:
                return self._reshape(x, result.shape)
            case "broadcast_in_dim":
                kept = dict(zip(options["broadcast_dimensions"], shapes[0], strict=True))
                aligned = tuple(kept.get(axis, 1) for axis in axes)
                x = self._reshape(x, aligned)
                return x if aligned == result.shape else g("Expand", x, self._lengths(result.shape))
            case "transpose":
                return g.transpose(x, options["permutation"])
            case "concatenate":
                return g("Concat", *inputs, axis=options["dimension"])
            case "stack":
                return g("Concat", *(g("Unsqueeze", part, [options["axis"]]) for part in inputs), axis=options["axis"])
            case "tile":
                return g("Tile", x, self._lengths(options["reps"]))
            case "rev":
                return flip(g, x, options["dimensions"])
            case "slice":
                return self._slice(x, options["start_indices"], options["limit_indices"], axes, options["strides"])
            case "dynamic_slice":
                starts = g("Concat", *(self._reshape(start, [1]) for start in inputs[1:]), axis=0)
                starts = self._clamped(starts, shapes[0], result.shape, axes)
                return g("Slice", x, starts, g("Add", starts, self._lengths(result.shape)))
            case "pad":
                padding = options["padding_config"]
                spread = self._dilate(x, shapes[0], [gap + 1 for _, _, gap in padding], inputs[1])
                return self._pad(spread, [edges[:2] for edges in padding], inputs[1])
            case "gather":
                return self._gather(inputs, shapes, result.shape, options)
            case "dim_as_value":
                return g.cast(self._reshape(self._lengths([options["dim"]]), []), result.dtype)
            case "iota":
                return g.cast(self._iota(result.shape, options["dimension"]), result.dtype)
        return None

    def _reduction(self, name: str, inputs: list, shapes: list, result: Any, options: dict) -> Value | None:
        g, x = self.graph, inputs[0] if inputs else ""
        if name in _REDUCTIONS:
            # An axis at a time keeps a float32 sum of millions of pixels accurate.
            for axis in sorted(options["axes"], reverse=True):
                x = g(_REDUCTIONS[name], x, [axis], keepdims=0)
            return x
        match name:
            case "argmax" | "argmin":
                return g.cast(g(f"Arg{name[3:].title()}", x, axis=options["axes"][0], keepdims=0), result.dtype)
            case "cumsum":
                return g("CumSum", x, options["axis"], reverse=int(options["reverse"]))
            case "dot_general":
                return self._dot(inputs, shapes, options)
            case "conv_general_dilated":
                return self._convolution(inputs, shapes, options)
            case "reduce_window_max" | "reduce_window_sum":
                return self._pool(x, shapes[0], options, is_sum=name.endswith("sum"))
            case "reduce_window_min":
                return g("Neg", self._pool(g("Neg", x), shapes[0], options, is_sum=False))
        return None

    def _lengths(self, lengths: Iterable[Any]) -> Value:
        return self.graph.lengths(lengths, self.symbols)

    def _reshape(self, x: Value, shape: Iterable[Any]) -> Value:
        lengths = self._lengths(shape)
        if isinstance(x, str) or isinstance(lengths, str):
            return self.graph("Reshape", x, lengths, allowzero=1)
        return x.reshape(lengths)

    def _slice(self, x: Value, starts: Iterable, ends: Iterable, axes: Iterable, steps: Iterable | None = None) -> str:
        return self.graph("Slice", x, *map(self._lengths, (starts, ends, axes, *([steps] if steps else []))))

    def _pad(self, x: Value, padding: Sequence[Sequence[Any]], fill: Any) -> Value:
        """Pads each axis by (before, after). A negative amount crops."""
        amounts = [edges[side] for side in (0, 1) for edges in padding]
        return x if all(amount == 0 for amount in amounts) else self.graph("Pad", x, self._lengths(amounts), fill)

    def _dilate(self, x: Value, shape: Sequence[Any], factors: Sequence[int], fill: Any) -> Value:
        """Puts `factor - 1` copies of `fill` between the neighbours along each axis."""
        shape = list(shape)
        for axis, factor in enumerate(factors):
            if factor > 1:
                gaps = [(0, factor - 1 if other == axis + 1 else 0) for other in range(len(shape) + 1)]
                shape[axis] *= factor
                x = self._reshape(self._pad(self.graph("Unsqueeze", x, [axis + 1]), gaps, fill), shape)
                shape[axis] -= factor - 1
                x = self._slice(x, [0], [shape[axis]], [axis])
        return x

    def _iota(self, shape: Sequence[Any], axis: int) -> str:
        """Each element's index along `axis`, as int64."""
        counts = self.graph("Range", 0, self._reshape(self._lengths([shape[axis]]), []), 1)
        aligned = [length if other == axis else 1 for other, length in enumerate(shape)]
        return self.graph("Expand", self._reshape(counts, aligned), self._lengths(shape))

    def _clamped(self, starts: Value, shape: Sequence[Any], sizes: Sequence[Any], axes: Iterable[int]) -> str:
        """As in XLA, a window that would leave the array is moved back into it."""
        room = self._lengths(shape[axis] - sizes[axis] for axis in axes)
        return self.graph("Min", self.graph("Max", self.graph.cast(starts, np.int64), 0), room)

    def _gather(self, inputs: list, shapes: list, result_shape: Sequence[Any], options: dict) -> Value:
        """Cuts a window at each of several places. JAX also slices this way along an axis of unknown length."""
        g, numbers, sizes, shape = self.graph, options["dimension_numbers"], options["slice_sizes"], shapes[0]
        fill = options["fill_value"]
        if numbers.operand_batching_dims or not (fill is None or math.isnan(fill)):
            raise NotImplementedError("indexing that is batched, or that fills in values outside the array")
        batch, indexed = shapes[1][:-1], list(numbers.start_index_map)
        others = [axis for axis in range(len(shape)) if axis not in indexed]
        x = inputs[0]
        if cropped := [axis for axis in others if sizes[axis] != shape[axis]]:
            x = self._slice(x, [0] * len(cropped), [sizes[axis] for axis in cropped], cropped)
        starts, window = self._clamped(inputs[1], shape, sizes, indexed), [sizes[axis] for axis in indexed]
        if not batch:
            return self._reshape(g("Slice", x, starts, g("Add", starts, self._lengths(window)), indexed), result_shape)
        offsets = g("Concat", *(self._iota([*window, 1], axis) for axis in range(len(window))), axis=-1)
        places = g("Add", self._reshape(starts, [*batch, *[1] * len(window), len(window)]), offsets)
        windows: Value = g("GatherND", g.transpose(x, indexed + others), places)
        windows = g.transpose(windows, [*range(len(batch)), *len(batch) + np.argsort(indexed + others)])
        # The batch axes now come first, and the result has them between the window's own axes.
        order = [*(axis for axis in range(len(result_shape)) if axis not in numbers.offset_dims), *numbers.offset_dims]
        return g.transpose(self._reshape(windows, [result_shape[axis] for axis in order]), np.argsort(order))

    def _dot(self, inputs: list, shapes: list, options: dict) -> Value:
        """As a batched matrix product, with each operand's free axes merged into one."""
        (summed, batch), operands, free_shapes = options["dimension_numbers"], [], []
        for side, shape in enumerate(shapes):
            free = [axis for axis in range(len(shape)) if axis not in (*summed[side], *batch[side])]
            groups = (batch[side], free, summed[side]) if side == 0 else (batch[side], summed[side], free)
            ordered = self.graph.transpose(inputs[side], itertools.chain(*groups))
            operands.append(self._reshape(ordered, [math.prod(shape[axis] for axis in group) for group in groups]))
            free_shapes += [shape[axis] for axis in free]
        return self._reshape(self.graph("MatMul", *operands), [*(shapes[0][axis] for axis in batch[0]), *free_shapes])

    def _convolution(self, inputs: list, shapes: list, options: dict) -> Value:
        g, layout = self.graph, options["dimension_numbers"]
        if options["batch_group_count"] != 1:
            raise NotImplementedError("a convolution with batch groups")
        x, kernel = g.transpose(inputs[0], layout.lhs_spec), g.transpose(inputs[1], layout.rhs_spec)
        padding, spacing, groups = options["padding"], options["lhs_dilation"], options["feature_group_count"]
        shared = {"dilations": options["rhs_dilation"], "group": groups}
        if max(spacing) > 1 and max(options["window_strides"]) == groups == 1:
            # ONNX's transposed convolution flips the kernel, and gives every output that any input reaches.
            axes = range(2, len(shapes[1]))
            kernel = flip(g, g.transpose(kernel, (1, 0, *axes)), axes)
            reaches = [(shapes[1][layout.rhs_spec[axis]] - 1) * shared["dilations"][axis - 2] for axis in axes]
            excess = [(before - reach, after - reach) for (before, after), reach in zip(padding, reaches, strict=True)]
            output = self._pad(g("ConvTranspose", x, kernel, strides=spacing, **shared), [(0, 0), (0, 0), *excess], 0.0)
        else:
            x = self._dilate(x, [shapes[0][axis] for axis in layout.lhs_spec], (1, 1, *spacing), 0.0)
            amounts = [edges[side] for side in (0, 1) for edges in padding]
            if all(isinstance(amount, int) and amount >= 0 for amount in amounts):
                shared["pads"] = amounts
            else:
                x = self._pad(x, [(0, 0), (0, 0), *padding], 0.0)
            output = g("Conv", x, kernel, strides=options["window_strides"], **shared)
        return g.transpose(output, np.argsort(layout.out_spec))

    def _pool(self, x: Value, shape: Sequence[Any], options: dict, is_sum: bool) -> Value:
        """The largest value, or the sum, of each window over the height and width of (b, h, w, c) images."""
        g, window, strides = self.graph, options["window_dimensions"], options["window_strides"]
        is_spatial = len(shape) == 4 and all(window[axis] == strides[axis] == 1 for axis in (0, 3))
        if not is_spatial or max(*options["base_dilation"], *options["window_dilation"]) > 1:
            raise NotImplementedError("pooling that is dilated, or is not over the height and width of (b, h, w, c)")
        if not all(isinstance(length, int) for length in (*window, *strides)):
            raise NotImplementedError("a pooling window that depends on the image's size; take jnp.mean or jnp.max")
        x = g.transpose(self._pad(x, options["padding"], 0.0 if is_sum else -math.inf), (0, 3, 1, 2))
        pooled = g("AveragePool" if is_sum else "MaxPool", x, kernel_shape=window[1:3], strides=strides[1:3])
        return g.transpose(g("Mul", pooled, float(math.prod(window))) if is_sum else pooled, (0, 2, 3, 1))


def flip(graph: Graph, x: Value, axes: Iterable[int]) -> Value:
    """Reverses `x` along `axes`."""
    axes = tuple(axes)
    if not isinstance(x, str):
        return np.flip(x, axes)
    return graph("Slice", x, [-1] * len(axes), [-(2**62)] * len(axes), axes, [-1] * len(axes)) if axes else x


def _is_literal(variable: Any) -> bool:
    return isinstance(variable, core.Literal)


def _live_equations(jaxpr: Any) -> list[Any]:
    """The equations that the results depend on. A network's side outputs, for one, are not among them."""
    needed, live = set(itertools.filterfalse(_is_literal, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            live.append(equation)
            needed.update(itertools.filterfalse(_is_literal, equation.invars))
    return live[::-1]
