"""Fusing an FX graph.

`choosing` picks the regions, and `rewrite` puts a `FusedRegion` of `calling` in the place of each.
When a region first meets a class of shapes, `aten` lowers it to the tensor IR and the compiler
makes a plan.
"""
