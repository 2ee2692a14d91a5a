"""The files that serving runtimes load. Runtimes time the same files that exports write.

A format's layout and size are plain Python. Only writing a file needs the format's library.
"""
