import os
import warnings

import jax
import numpy as np
import pytest
from jax._src import compilation_cache

from rsnet.runtime import compile_cache, traces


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


def test_a_stored_trace_serves_only_the_same_settings_shapes_and_code(cache_folder, monkeypatch):
    def run(factor, size):
        traces._program.cache_clear()  # As in a new process.
        return traces.call(scale, factor, {"x": np.ones(size, np.float32)})[0].sum(), scale.traced

    scale.traced = 0
    assert [run(2, 3), run(2, 3), run(5, 3), run(5, 4)] == [(6, 1), (6, 1), (15, 2), (20, 3)]
    for entry in cache_folder.glob("traced-*"):
        entry.write_bytes(entry.read_bytes()[:50])
    assert [run(2, 3), run(2, 3)] == [(6, 4), (6, 4)]
    monkeypatch.setattr(traces, "_code", lambda: ["edited"])
    assert run(2, 3) == (6, 5)
