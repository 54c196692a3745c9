"""Settings for the whole process. The command may make them, and a library must not."""

import atexit
import gc
import logging
import os

from lmloom._runtime.allocator import keep_freed_blocks


def tune_process() -> None:
    # Importing torch makes many lasting objects. Collecting among them, again and again and
    # once more at exit, would add a quarter to the time of a short command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # torch's C++ would advise on options of DistributedDataParallel that users cannot set.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Nor can they help it that gloo has no all-to-all.
    logging.getLogger("torch.distributed.tensor._collective_utils").setLevel(logging.ERROR)
    keep_freed_blocks(32)  # Otherwise each step faults its temporaries in afresh.
