"""Chips, slices, meshes and shardings."""
