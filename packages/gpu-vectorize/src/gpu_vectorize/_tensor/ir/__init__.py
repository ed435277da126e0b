"""The tensor IR: sizes, views, nodes and graphs, and the launches that they become."""
