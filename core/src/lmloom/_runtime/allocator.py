"""What glibc does with freed memory. The setting is for the whole process."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_blocks(megabytes: int) -> None:
    """Those up to that size are used again, which is fast. Larger ones go back to the system."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, megabytes * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 * megabytes * 2**20)
