"""Costs. A graph runs once on fake tensors, and the record of that run becomes a `Report`.

Costs are taken from the ATen kernels that each node reaches. So one small set of rules serves
every tracer and every spelling, and a reshape that copies is told from one that does not.
"""
