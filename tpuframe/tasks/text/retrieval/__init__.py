"""Ranking documents for queries: `tpuframe search`, and the metrics of a ranking."""
