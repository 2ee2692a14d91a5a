"""The built-in runtimes, one file each. The registry finds them through their entry points."""
