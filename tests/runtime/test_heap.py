import platform
import subprocess
import sys

import pytest

# The limit leaves room for this script, but not beside the whole reserve.
SCRIPT = """
import mmap, resource
resource.setrlimit(resource.RLIMIT_AS, (5 * 2**30,) * 2)
from rsnet.runtime import heap
heap.tune()
print(len(mmap.mmap(-1, 2**32)))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_the_reserve_leaves_most_of_a_limited_address_space():
    assert int(subprocess.check_output([sys.executable, "-c", SCRIPT])) == 2**32
