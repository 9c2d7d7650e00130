"""The run directory: its claim, its checkpoints with their checksums, and its log."""
