"""Settings for the whole process. The command may make them, and a library must not."""

import atexit
import ctypes
import gc
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's


def tune_process() -> None:
    # Importing torch makes many lasting objects. Collecting among them, again and again and
    # once more at exit, would add a quarter to the time of a short command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # torch's C++ would advise on options of DistributedDataParallel that users cannot set.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Keep freed blocks of up to 32 MB, or else each step faults its temporaries in afresh.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
