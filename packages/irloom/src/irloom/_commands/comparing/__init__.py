"""Finding where two models part ways, for `compare`."""
