"""Experiment trackers. Each runs in a process of its own, which follows the run's metrics.jsonl."""

from tpuframe.checkpoint.trackers.process import TRACKERS_FOLDER, TrackerProcess, require_trackers

__all__ = ["TRACKERS_FOLDER", "TrackerProcess", "require_trackers"]
