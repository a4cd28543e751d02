"""Faster forms of the layers: Pallas kernels on NVIDIA GPUs, Winograd on CPUs, and deferred normalisation on both.

No network imports this package. Inside `with accelerated():`, Flax hands each layer's call to it instead, with the
same variables and, up to rounding, the same result. `convolution.py` alone chooses a kernel.
"""

from rsnet.models.fused.layers import accelerated

__all__ = ["accelerated"]
