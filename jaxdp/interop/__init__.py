"""Models that users already have: in Gymnasium, QuantEcon, pymdptoolbox, Storm or a table."""

import lazy_loader

# Each reader in `__init__.pyi` is imported on first use, with the libraries that it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
