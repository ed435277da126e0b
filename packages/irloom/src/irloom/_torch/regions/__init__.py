"""The model fuser.

When a graph is fused, `selection` picks the regions and `rewrite` puts a `region.FusedRegion` in
the place of each. When a region first meets a set of shapes, `tracing` turns it into lazy `tensors`
through the table in `ops`, `scheduling` groups those into launches, `kernels` compiles each
distinct launch once, and `plan` writes the few lines of Python that later calls run.
"""
