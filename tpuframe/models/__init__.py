"""The models that tpuframe ships: T5 and a recommender."""
