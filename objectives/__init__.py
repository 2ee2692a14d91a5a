"""The built-in objectives: plug-ins like any other, one file each."""
