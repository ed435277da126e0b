"""Matrix multiplication.

formats                     how the operands lie in memory, and the register tiles that suit them
floats, integers, blocks    the microkernels of each kind of format, written on `microkernel`
dots                        the instructions that multiply 8-bit integers
multiply                    the loop that runs microkernels over a tile
packing, tiles, depthwise   the launches
"""
