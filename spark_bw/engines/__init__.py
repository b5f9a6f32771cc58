"""The engines, which run a function on every block and combine the results."""
