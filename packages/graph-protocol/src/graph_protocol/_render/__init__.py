"""A `Report` as text, as Graphviz and as a web page."""
