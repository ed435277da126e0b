"""Fusing an FX graph.

`selection` picks the regions, and `rewrite` puts a `region.FusedRegion` in the place of each. When
a region first meets a class of shapes, `aten` lowers it to the tensor IR and the compiler makes a
plan. `signatures` says which sizes vary, and `binding` gives the plan's results as torch's tensors.
"""
