"""Scheduled retraining: the model store, the data quality gate, the promotion rule, and the run that combines them."""
