import os
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest
from jax._src import compilation_cache

from rsnet import ops
from rsnet.runtime import compile_cache, executables


@pytest.fixture
def cache_folder(tmp_path):
    compile_cache.enable()
    changes = {"jax_compilation_cache_dir": str(tmp_path), "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: jax.config.values[name] for name in changes}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(changes)
    yield tmp_path
    apply(before)


def test_a_damaged_entry_is_replaced_without_a_warning(cache_folder):
    def compile_and_run():
        return jax.jit(lambda x: x * 3 + 1)(2)

    compile_and_run()
    (entry,) = cache_folder.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert compile_and_run() == 7
    assert compilation_cache.decompress_executable(entry.read_bytes())


def test_the_entries_used_longest_ago_go_first(tmp_path):
    entry = compilation_cache.compress_executable(os.urandom(1000))
    cache = compile_cache.FolderCache(str(tmp_path), limit_bytes=3500)
    for age, key in enumerate("abc"):
        cache.put(key, entry)
        os.utime(tmp_path / f"{key}-cache", (age, age))
    assert cache.get("a") == entry
    cache.put("d", entry)
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["a", "c", "d"]


def scale(factor, arrays):
    scale.traced += 1
    return [factor * arrays["x"]]


def test_a_stored_executable_serves_only_the_same_settings_shapes_code_and_flags(cache_folder, monkeypatch):
    def run(factor, size):
        executables._libraries.cache_clear()  # As in a new process.
        return executables.jit("factor")(scale)(factor, {"x": np.ones(size, np.float32)})[0].sum(), scale.traced

    scale.traced = 0
    monkeypatch.setattr(executables, "code_version", lambda *_: "first")
    assert [run(2, 3), run(2, 3), run(5, 3), run(5, 4)] == [(6, 1), (6, 1), (15, 2), (20, 3)]
    for entry in cache_folder.glob("executable-*"):
        entry.write_bytes(entry.read_bytes()[:50])
    assert [run(2, 3), run(2, 3)] == [(6, 4), (6, 4)]
    monkeypatch.setattr(executables, "code_version", lambda *_: "edited")
    assert run(2, 3) == (6, 5)
    monkeypatch.setenv("XLA_FLAGS", f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX")
    assert run(2, 3) == (6, 6)


def test_a_stored_function_works_under_jit_and_vmap_and_keeps_weak_types(cache_folder):
    rows = np.arange(6, dtype=np.float32).reshape(2, 3)
    masks = np.stack([np.eye(9, dtype=bool), np.ones((9, 9), bool)])
    np.testing.assert_array_equal(jax.jit(jax.vmap(ops.skeletonize))(masks), [ops.skeletonize(mask) for mask in masks])

    def times(x, factor):
        return x * factor

    times.__module__ = "rsnet.times"
    stored = executables.jit()(times)
    assert stored(rows.astype(np.float16), 2.0).dtype == np.float16
    assert stored(rows.astype(np.float16), factor=np.float32(2)).dtype == np.float32


def test_an_executable_that_was_stored_twice_runs_in_a_new_process(tmp_path):
    script = """
import numpy as np, jax.numpy as jnp
from rsnet import ops
from rsnet.runtime import compile_cache, executables

def wave(x):
    print("traced")
    return jnp.sin(x) + 1

wave.__module__ = "rsnet.wave"
compile_cache.enable()
print(executables.jit()(wave)(np.zeros(3, np.float32)))
"""

    def run():
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)

    assert run() == "traced\n[1. 1. 1.]\n"
    (entry,) = tmp_path.glob("executable-*")
    entry.unlink()  # JAX's own entry for the program stays.
    assert [run(), run()] == ["traced\n[1. 1. 1.]\n", "[1. 1. 1.]\n"]
