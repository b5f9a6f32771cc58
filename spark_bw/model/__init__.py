"""Immutable parameters, additive expected counts and the model file format."""
