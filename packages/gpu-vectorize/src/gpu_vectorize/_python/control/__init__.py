"""The state of a translation, the values that it holds, and branches and loops over them."""
