"""Jobs for the GPU command's worker, in a module that it can import quickly."""

import os
import time


def works():
    return {}


def raises():
    raise MemoryError("too large")


def crashes():
    os._exit(1)


def hangs():
    time.sleep(600)
