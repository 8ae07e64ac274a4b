"""The architecture study: its presets, its stages, and the work that runs in subprocesses."""
