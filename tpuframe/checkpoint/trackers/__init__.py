"""Experiment trackers. Each runs in a process of its own, which follows the run's metrics.jsonl."""

from tpuframe.checkpoint.trackers.process import TRACKERS_FOLDER, TrackerProcess, require_trackers
from tpuframe.checkpoint.trackers.writers import Outcome

__all__ = ["TRACKERS_FOLDER", "Outcome", "TrackerProcess", "require_trackers"]
