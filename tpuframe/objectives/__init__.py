"""Training objectives, one a file. Each says what a record holds and what the loss is.

Names load on first use, so that input workers need not import JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
