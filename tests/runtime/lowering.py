"""Runs every job as on an accelerator, and lowers each program that it calls for TPU and for CUDA.

`test_lowering.py` runs this as a script, because `jax.jit` and `jax.pmap` must be wrapped before rsnet is imported.
Most programs are only lowered, and answer with ones. The last line printed is a JSON report.
"""

import collections
import dataclasses
import json
import os
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
# The jobs branch on what these programs give.
REALLY_RUN = ("cracks.severity", "rsnet.evaluation", "rsnet.ops", "rsnet.pipeline.sampling.plan")
platforms = ["tpu", "cuda"]
defined, traced, texts = set(), set(), collections.defaultdict(str)
real_jit = jax.jit


def lowering(transform):
    def wrap(function, **options):
        options.pop("compiler_options", None)  # Only an outermost program may have these.
        program = transform(function, **options)
        owner = getattr(function, "func", function)
        name = f"{getattr(owner, '__module__', '')}.{getattr(owner, '__qualname__', '')}"
        if not sys._getframe(1).f_globals["__name__"].startswith(("rsnet.", "cracks.")):
            return program
        defined.add(name)
        answers = {}

        def call(*args, **keywords):
            traced.add(name)
            leaves = jax.tree.leaves((args, keywords))
            if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                return program(*args, **keywords)
            key = str([*platforms, *(getattr(x, "shape", None if isinstance(x, int) else x) for x in leaves)])
            if key not in answers:
                outer = real_jit(lambda: program(*args, **keywords)).trace()
                texts[name] += outer.lower(lowering_platforms=tuple(platforms)).as_text()
                answers[key] = outer.out_info
            if name.startswith(REALLY_RUN):
                return program(*args, **keywords)
            return jax.tree.map(lambda out: jnp.asarray(np.ones(out.shape, out.dtype)), answers[key])

        return call

    return wrap


jax.jit, jax.pmap = lowering(jax.jit), lowering(jax.pmap)


def run_jobs(folder):
    from helpers import TINY, save
    from scipy import ndimage

    import cracks
    import rsnet
    from cracks.demo import draw_crack
    from cracks.evaluation import classifiers
    from rsnet import parallel
    from rsnet.inference import tiled
    from rsnet.models.resnet import Encoder
    from rsnet.models.weights import initialise
    from rsnet.training import loop

    parallel.on_accelerator = lambda: True
    loop.draw_curves = lambda *_: None
    data = folder / "data"
    for seed in range(1, 7):
        photo, mask = draw_crack(seed, (100, 120))
        mask = ndimage.binary_dilation(mask, iterations=seed) & (np.arange(120) < 20 + 15 * seed)
        save(data / f"images/{seed}.png", photo)
        save(data / f"masks/{seed}.png", mask)

    tiny = TINY | {"train.steps": 10, "train.validations": 1}
    everything = {"loss.cl_dice": 0.1, "loss.skeleton_recall": 0.1, "augment.rotate": True, "augment.shadows": 0.2}
    model = rsnet.train("vessels/fast", data, folder / "unet", tiny | everything)
    streamed = {"input.mode": "resize", "input.scale": 3.0, "input.contrast": "local", "data.resident_mb": 1}
    rsnet.train("base", data, folder / "attention", tiny | streamed | {"model.name": "attention"})
    rsnet.train("base", data, folder / "sides", tiny | {"model.name": "sides", "train.teacher": str(folder / "unet")})
    rsnet.evaluate(model, data, split="all")
    model.predict(photo)
    dataclasses.replace(model, flips=True).predict([np.tile(photo, (*own, 1)) for own in ((1, 1), (1, 2), (2, 1))])
    tiled.place(np.zeros((1, 8, 8), np.float32), (1, 1), (16, 16))
    rsnet.measure(mask)
    rsnet.ops.connected_to(mask, mask)
    rsnet.ops.resize(photo, (50, 60))
    rsnet.ops.distance_transform(mask)

    small = {f"model.{name}": (4, 4) for name in cracks.load_grower().config["model"] if "widths" in name}
    del tiny["model.widths"]
    cracks.train("cracks/generator", data, folder / "gan", tiny | small).grow(*draw_crack(1, (100, 120)), 3)
    cracks.segment("cracks/grown", data, folder / "grown", TINY | tiny | {"grow.model": str(folder / "gan")})
    patches = np.zeros((3, 32, 32, 3), np.uint8)
    next(classifiers.small_network(patches, np.arange(3) == 1, [np.arange(3) == 2]))
    classifiers._features(initialise(Encoder(), 0, np.float32(patches)), patches)
    parallel._maximum(np.zeros(2, np.int32))

    # Later versions of jaxlib lower Pallas kernels only where the CUDA plug-in is installed.
    if has_triton := jaxlib.version.__version_info__ <= (0, 10, 2):
        platforms[:] = ["cuda"]
        parallel.has_bf16_tensor_cores, jax.default_backend = lambda: True, lambda: "gpu"
        jax.clear_caches()
        rsnet.train("vessels/fast", data, folder / "fused", TINY | tiny)
    return has_triton


with tempfile.TemporaryDirectory() as scratch:
    os.environ["XDG_CACHE_HOME"] = scratch  # The made-up answers must not reach a cache that outlives this.
    with_triton = run_jobs(Path(scratch))
features = ("stablehlo.while", "stablehlo.all_reduce", "bf16", "triton")
found = {name: [word for word in features if word in text] for name, text in texts.items()}
json.dump({"never traced": sorted(defined - traced), "programs": found, "with triton": with_triton}, sys.stdout)
