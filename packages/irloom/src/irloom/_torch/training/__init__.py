"""Preparing the graphs of a training step for the fuser.

`partition` splits AOTAutograd's joint graph, after `pooling` has spared it a large activation.
`layouts` lets images keep their channels last from the forward pass to the backward pass. `foreach`
unrolls the ops of an optimiser's step.
"""
