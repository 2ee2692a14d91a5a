"""The Python API, whose names `nas` exports. The commands are thin wrappers around it."""
