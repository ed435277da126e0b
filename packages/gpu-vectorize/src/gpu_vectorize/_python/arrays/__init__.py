"""Arrays and lists inside a kernel: their memory, their layout, subscripts and iteration."""
