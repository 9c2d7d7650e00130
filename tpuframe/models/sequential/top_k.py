"""Keeps these names importable here. They live in `tpuframe.parallel.top_k`."""

from tpuframe.parallel.top_k import BLOCK_ITEMS, TopItems, sharded_top_k  # noqa: F401
