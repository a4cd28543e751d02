"""Builds ONNX graphs, node by node."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# Antialiased resizing needs opset 18. Anything newer would shut out older runtimes.
_OPSET, _IR_VERSION = 18, 8
_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
Value = str | np.ndarray  # The name of a tensor in the graph, or a constant.


def onnx_dtype(dtype: Any) -> np.dtype:
    """The dtype that stands for `dtype`. Every float is a float32, which is the only one that all runtimes cover."""
    return np.dtype(dtype if np.dtype(dtype).kind in "biu" else np.float32)


def tensor_type(dtype: Any) -> int:
    """ONNX's code for a dtype."""
    return helper.np_dtype_to_tensor_dtype(onnx_dtype(dtype))


class Graph:
    """Collects nodes and constants. Asking twice for the same node or constant adds it once."""

    def __init__(self) -> None:
        self._nodes: dict[str, onnx.NodeProto] = {}
        self._constants: dict[tuple, onnx.TensorProto] = {}

    def __call__(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Adds a node and returns its output's name. An input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        key = repr((operator, names, name, attributes))
        if key not in self._nodes:
            self._nodes[key] = helper.make_node(operator, names, [name or f"node{len(self._nodes)}"], **attributes)
        return self._nodes[key].output[0]

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(onnx_dtype(array.dtype))
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, f"constant{len(self._constants)}")
        return self._constants[key].name

    def cast(self, value: Value, dtype: Any) -> str:
        return self("Cast", value, to=tensor_type(dtype))

    def transpose(self, value: Value, order: Iterable[int]) -> Value:
        order = [int(axis) for axis in order]
        if order == sorted(order):
            return value
        return self("Transpose", value, perm=order) if isinstance(value, str) else value.transpose(order)

    def lengths(self, lengths: Iterable[Any], symbols: Mapping[str, str]) -> Value:
        """A vector of int64, such as a shape. Its entries may be JAX's symbolic expressions in `symbols`."""

        def evaluate(node: ast.expr) -> Value:
            match node:
                case ast.Constant(value=number):
                    return np.array([number], np.int64)
                case ast.Name(id=symbol):
                    return symbols[symbol]
                case ast.UnaryOp(op=ast.USub(), operand=operand):
                    return self("Neg", evaluate(operand))
                case ast.BinOp(left=left, op=operator, right=right):
                    return self(_ARITHMETIC[type(operator)], evaluate(left), evaluate(right))
                case ast.Call(func=ast.Name(id="floordiv"), args=arguments):
                    # ONNX's division rounds towards zero, so the remainder is taken off first.
                    a, b = map(evaluate, arguments)
                    return self("Div", self("Sub", a, self("Mod", a, b)), b)
                case ast.Call(func=ast.Name(id="mod" | "max" | "min" as function), args=arguments):
                    return self(function.title(), *map(evaluate, arguments))
            raise NotImplementedError(f"the length {ast.unparse(node)}")

        lengths = list(lengths)
        if all(isinstance(length, int | np.integer) for length in lengths):
            return np.array(lengths, np.int64)
        expressions = (ast.parse(str(length).replace("^", "**"), mode="eval").body for length in lengths)
        return self("Concat", *map(evaluate, expressions), axis=0)

    def optional(self, name: str, default: str, dtype: Any) -> str:
        """The optional input `name` if it is given, and else the tensor `default`."""

        def branch(operator: str, source: str) -> onnx.GraphProto:
            output = helper.make_tensor_value_info(f"{name}_{operator}", tensor_type(dtype), None)
            return helper.make_graph([helper.make_node(operator, [source], [output.name])], output.name, [], [output])

        branches = {"then_branch": branch("OptionalGetElement", name), "else_branch": branch("Identity", default)}
        return self("If", self("OptionalHasElement", name), **branches)

    def to_model(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.ModelProto:
        """A model with only the nodes and constants that the outputs need."""
        needed, nodes = {output.name for output in outputs}, []
        for node in reversed(self._nodes.values()):
            if node.output[0] in needed:
                nodes.append(node)
                branches = [inner for attribute in node.attribute for inner in attribute.g.node]
                needed.update(name for reader in (node, *branches) for name in reader.input)
        constants = [constant for constant in self._constants.values() if constant.name in needed]
        graph = helper.make_graph(nodes[::-1], "rsnet", inputs, outputs, constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
