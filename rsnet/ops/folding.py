"""Lossless exchange of pixels for channels."""

from jaxtyping import Array, Shaped


def fold(image: Shaped[Array, "*batch h w c"], factor: int) -> Shaped[Array, "*batch h_out w_out c_out"]:
    """Turns each `factor`×`factor` block into channels, ordered by row, column, then channel.

    Args:
        image: (..., h, w, c), with sides that are multiples of `factor`.
        factor: The side of a block.

    Returns:
        (..., h / factor, w / factor, factor² c).
    """
    *batch, height, width, channels = image.shape
    if height % factor or width % factor:
        raise ValueError(f"sides must be multiples of {factor}, not {height}×{width}")
    blocks = image.reshape(*batch, height // factor, factor, width // factor, factor * channels)
    return blocks.swapaxes(-3, -2).reshape(*batch, height // factor, width // factor, factor * factor * channels)


def unfold(image: Shaped[Array, "*batch h w c"], factor: int) -> Shaped[Array, "*batch h_out w_out c_out"]:
    """The inverse of `fold`.

    Args:
        image: (..., h, w, factor² c).
        factor: The side of a block.

    Returns:
        (..., factor h, factor w, c).
    """
    *batch, height, width, channels = image.shape
    if channels % factor**2:
        raise ValueError(f"channels must be a multiple of {factor**2}, not {channels}")
    blocks = image.reshape(*batch, height, width, factor, channels // factor)
    return blocks.swapaxes(-3, -2).reshape(*batch, height * factor, width * factor, channels // factor**2)
