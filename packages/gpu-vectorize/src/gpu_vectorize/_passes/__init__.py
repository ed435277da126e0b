"""Analyses and transformations of kernels that every target shares."""
