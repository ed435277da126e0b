"""Reading operator entries: YAML, schemas, their groups, and their names in C++ and Python."""
