"""What can be trained from a config: `RunConfig`, and one folder a task."""
