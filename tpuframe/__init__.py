"""T5 training for TPUs in JAX and Flax.

Names load on first use, so that importing the package, or asking for `--help`, starts nothing.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
