"""Inference on one block: forward-backward, forward, Viterbi, forecasts, sampling and the log-space fallback."""
