"""The rules of `ema`. It is linear, and its transpose is the same scan in the other direction."""

from .. import ema


def shape(self, decay, dim, reverse):
    return self.new_empty(self.shape)


def backward(grad, self, decay, dim, reverse):
    return ema(grad, decay, dim, reverse=not reverse)


def jvp(tangent, self, decay, dim, reverse):
    return ema(tangent, decay, dim, reverse=reverse)
