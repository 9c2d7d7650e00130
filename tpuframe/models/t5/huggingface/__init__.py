"""T5 models as transformers stores them."""
