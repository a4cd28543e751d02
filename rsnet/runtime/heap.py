"""Tunes glibc's allocator for XLA's scratch memory, which is allocated and freed in every call.

By default such a block is unmapped when it is freed, and faulting it back in takes up to a third of a CPU step.
"""

import ctypes
import functools
import os
import platform
import threading
import time

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX, _MAX_FAST = -1, -4, -8, 1  # From <malloc.h>.
_HUGE_PAGES = 14  # MADV_HUGEPAGE, from <sys/mman.h>.
_RESERVED_BYTES = 2**32
_GROWTH_BYTES = 2**27
_WATCH_SECONDS = 0.03


@functools.cache
def tune() -> None:
    """Keeps freed blocks for reuse, on huge pages, and gives back those that go unused."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.valloc.restype = ctypes.c_void_p
    for option, value in ((_TRIM_THRESHOLD, 2**30), (_MMAP_MAX, 0), (_ARENA_MAX, 1), (_MAX_FAST, 0)):
        libc.mallopt(option, value)
    _reserve_huge_pages(libc)
    threading.Thread(target=_release_on_growth, args=(libc,), name="heap", daemon=True).start()


def _reserve_huge_pages(libc: ctypes.CDLL) -> None:
    """Makes the start of the heap use huge pages, which fault in several times as fast. Only used ones take memory."""
    import resource  # Windows has no such module.

    # A scheduler may limit the address space, of which the reserve must then leave most.
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    size = ctypes.c_size_t(min([_RESERVED_BYTES, *(limit // 16 for limit in limits if limit > 0)]))
    if block := ctypes.c_void_p(libc.valloc(size)):
        libc.madvise(block, size, _HUGE_PAGES)
        libc.valloc(2**22)  # This is never freed, so the heap cannot shrink past the block and forget that advice.
        libc.free(block)


def _release_on_growth(libc: ctypes.CDLL) -> None:
    """Gives free blocks back to the system whenever the process has grown.

    An aligned block often does not fit into the hole that the last one of its size has left. The process would then
    hold several copies of the scratch memory. In a steady state nothing grows, so nothing needs to be faulted in again.
    """
    with open("/proc/self/statm", "rb", buffering=0) as statm:

        def resident() -> int:
            return int(os.pread(statm.fileno(), 100, 0).split()[1]) * os.sysconf("SC_PAGE_SIZE")

        settled = resident()
        while True:
            time.sleep(_WATCH_SECONDS)
            if resident() > settled + _GROWTH_BYTES:
                libc.malloc_trim(0)
                settled = resident()
