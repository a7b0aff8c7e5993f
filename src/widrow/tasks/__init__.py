"""High-level tasks on arrays: each selects settings, runs a filter and returns a result object. No file I/O."""
