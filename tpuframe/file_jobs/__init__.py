"""Resumable jobs over the records of a file, for a model of any task, and their output files."""
