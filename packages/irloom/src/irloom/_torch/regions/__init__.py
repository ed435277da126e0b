"""Fusing an FX graph.

`selection` picks the regions, and `rewrite` puts a `region.FusedRegion` in the place of each. When
a region first meets a set of shapes, `aten` lowers it to the tensor IR, the tensor compiler makes a
plan, and `binding` connects that plan to torch's tensors.
"""
