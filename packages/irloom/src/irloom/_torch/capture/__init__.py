"""`irloom.fuse`: capturing a module as graphs, and choosing the graph for each call.

`module` makes one of the `twins` of a module, whose calls go to its `cache` of exports. An `export`
takes a call if the arguments have its `structure`, the sizes meet its `conditions` and the module's
`state` is as it was. On a miss, and within the `budget`, `attempts` are made at `tracing` the call,
with the sizes that `shapes` chooses to be dynamic. An exported `program` has just one graph.
`saving` keeps the graphs and their plans in a pickle.
"""
