"""Jobs for the GPU command's worker, in a module that it can import quickly."""

import os
import time


def works(budget):
    return {}


def raises(budget):
    raise MemoryError("too large")


def crashes(budget):
    os._exit(1)


def hangs(budget):
    time.sleep(600)
