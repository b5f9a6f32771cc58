"""Reads local files into memory on threads, with no JVM."""
