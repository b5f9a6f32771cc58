"""Training of many small groups at once. Each NumPy call and kernel call serves a whole stack of models."""
