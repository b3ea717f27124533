"""Keeping the garbage collector away from the libraries' objects.

A full collection of them takes about a second, and DeepSpeed asks for one whenever ZeRO-3 starts.
"""

import gc


def freeze_live_objects():
    gc.collect()
    gc.freeze()


def collect_rarely():
    gc.set_threshold(100_000)  # as the command line does
