"""Dynamic programming for finite Markov decision processes, with true error bounds."""

import lazy_loader

# The names in `__init__.pyi` are imported on first use, so a script loads only what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
