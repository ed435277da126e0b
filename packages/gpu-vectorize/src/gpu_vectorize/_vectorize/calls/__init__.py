"""From a Python call to a launch: arguments, options, broadcasting and array libraries."""
