"""Causal T5 layers over a sharded item table. It is used through `task: sequential`."""
