"""Decoding over any step function, and batches of inputs for it."""
