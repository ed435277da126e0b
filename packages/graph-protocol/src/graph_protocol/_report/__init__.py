"""A `Report`: its rows, its JSON, and its forms as text, as Graphviz and as a web page."""
