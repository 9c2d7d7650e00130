"""The training loop, for any model that a `Task` describes."""
