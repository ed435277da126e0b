"""The innermost loops, which keep their sums in registers.

`floats`, `integers` and `blocks` serve one kind of format each, and are written on `microkernel`.
`dots` has the instructions that multiply 8-bit integers. The others serve one operation each.
"""
