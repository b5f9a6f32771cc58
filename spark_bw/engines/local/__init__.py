"""The engine for data in memory. It runs on threads and starts no JVM."""
