import os
import warnings

import jax
import pytest
from jax._src import compilation_cache

from rsnet.runtime import compile_cache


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
