"""Where a run's metrics and messages go: files, trackers and the console."""
