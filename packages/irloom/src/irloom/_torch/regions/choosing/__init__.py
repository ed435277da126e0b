"""Which nodes of a graph become regions, and what each region may assume."""
