"""The built-in search spaces: plug-ins like any other, one file each."""
