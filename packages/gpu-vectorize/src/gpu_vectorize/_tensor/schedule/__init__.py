"""From a lowered graph to launches: loop nests, their fusion, memory and kernels."""
