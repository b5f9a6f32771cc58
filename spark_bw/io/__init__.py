"""Layout resolution and parsing, from Arrow batches to blocks. This package does not import PySpark."""
