"""Ops that any array library has: views, copies, indexing, reductions and sorting."""

from irloom._torch.aten.arrays import indexing, movement, reductions, searching, selection, views

__all__ = ["indexing", "movement", "reductions", "searching", "selection", "views"]
