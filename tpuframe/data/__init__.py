"""The input side: files, tokenizers, objectives and batches.

Names load on first use, so that reading a config imports nothing heavy.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
