"""The tensor level of the compiler. It knows neither a front end nor a processor.

ir         sizes, views, nodes and graphs
library    the operations that front ends build graphs from
passes     rewrites of a graph
schedule   from a graph to launches
pipeline   the list of all those steps
"""
