"""The emission family protocol, the registry of families, and a module for each family."""
