"""Types, shapes and small constants, followed through operators, branches, loops and calls."""
