"""Matrix multiplication.

formats, operations          how operands lie in memory, and what a launch says of them
microkernels                 the innermost loops
multiply, epilogues          the work on one tile
packing, blocked, attention  the launches, which `tiles` cuts up
"""
