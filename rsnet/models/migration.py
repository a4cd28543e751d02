"""Converts the built-in segmenters' weights from version 1, which did not use Flax's own layers."""

from collections.abc import Mapping

from jaxtyping import PyTree


def upgrade(tree: PyTree, name: str = "") -> PyTree:
    """Gives version 1 weights the names and shapes of today's. Weights that have those already stay as they are.

    Args:
        tree: A built-in segmenter's variables, its parameters, or a tree shaped like them, such as Adam's moments.
        name: The name of the layer that `tree` belongs to.
    """
    if not isinstance(tree, Mapping):
        return tree
    if set(tree) == {"kernel", "scale", "bias"}:
        return {"conv": {"kernel": tree["kernel"]}, "norm": {"scale": tree["scale"], "bias": tree["bias"]}}
    if set(tree) == {"mean_and_variance"}:
        return {"norm": dict(zip(("mean", "var"), tree["mean_and_variance"], strict=True))}
    if "kernel" in tree and tree["kernel"].ndim == 2:
        kernel = tree["kernel"]
        if name.startswith("grow"):
            # The matrix gave the four output pixels in reading order, and `nn.ConvTranspose` has them reversed.
            return {**tree, "kernel": kernel.reshape(len(kernel), 2, 2, -1).transpose(1, 2, 0, 3)[::-1, ::-1]}
        if name.startswith(("head", "side")):
            return {**tree, "kernel": kernel[None, None]}
    return {key: upgrade(branch, key) for key, branch in tree.items()}
