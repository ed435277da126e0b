"""Matrix multiplication: microkernels, the packing of their operands, and their tiles."""
