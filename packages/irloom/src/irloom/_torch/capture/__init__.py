"""`irloom.fuse`: capturing a module as graphs, and choosing the graph for each call."""
