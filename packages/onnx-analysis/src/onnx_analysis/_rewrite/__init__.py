"""Rewrites. Each copies the model, and then changes only the copy."""
