"""Fourier transforms. A signal's last axis has its real part, and any imaginary one."""

from __future__ import annotations

from gpu_vectorize._internal import ShapeError, Size, Tensor, fourier, ir, ops, replaced, sizes
from onnx_analysis.runtime._import.ops.table import lowers, require_alike
from onnx_analysis.runtime._import.values import Unsupported


def _parts(x: Tensor) -> list[Tensor]:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ShapeError("the last axis of a signal must have 1 or 2 elements")
    return [ops.widened(x).select(x.ndim - 1, n) for n in range(x.shape[-1])]


def _signal(parts: list[Tensor], type_: ir.Type) -> Tensor:
    """In memory the parts stay apart, as the transform leaves them."""
    whole = ops.concat([x.unsqueeze(0) for x in parts], 0)
    return ops.cast(whole.move_axis(0, -1), type_)


def _spectrum(
    parts: list[Tensor], axis: int, onesided: int, window: Tensor | None = None
) -> fourier.Complex:
    """With a `window`, the axis is the last."""
    if len(parts) == 2:
        if onesided:
            raise ShapeError("a complex signal has no one-sided spectrum")
        parts = [ops.multiply(x, window) for x in parts] if window else parts
        return fourier.fft(fourier.Complex(*parts), axis)
    half = fourier.rfft(parts[0], axis, window)
    return half if onesided else fourier.whole_spectrum(half, axis, int(parts[0].shape[axis]))


@lowers("DFT")
def _dft(
    x: Tensor,
    dft_length: int | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
    has_fallback: bool,
) -> Tensor:
    parts, axis = _parts(x), x.axis((-2 if opset >= 20 else 1) if axis is None else axis)
    if axis == x.ndim - 1:
        raise ShapeError("the last axis is not one of the signal's")
    if has_fallback and dft_length is None and not sizes.is_static(x.shape[axis]):
        raise Unsupported("each length of its signal would be compiled anew")
    is_real, length = inverse and onesided, int(x.shape[axis] if dft_length is None else dft_length)
    if is_real and dft_length is None:
        length = 2 * (length - 1)
    if length < 1:
        raise ShapeError(f"the length {length} is not positive")
    taken = length // 2 + 1 if is_real else length
    parts = [ops.pad(each, axis, 0, taken - each.shape[axis]) for each in parts]
    if not parts[0].size:
        bins = length // 2 + 1 if onesided and not inverse else length
        return ops.full((*replaced(parts[0].shape, axis, bins), 1 if is_real else 2), 0, x.type)
    if not inverse:
        return _signal([*_spectrum(parts, axis, onesided)], x.type)
    spectrum = fourier.Complex(*[*parts, ops.full(parts[0].shape, 0, parts[0].type)][:2])
    if is_real:
        spectrum = fourier.whole_spectrum(spectrum, axis, length)
    scale = ops.scalar(1 / length, parts[0].type)
    signal = fourier.fft(spectrum, axis, inverse=True).map(lambda each: ops.multiply(each, scale))
    return _signal([signal.real] if is_real else [*signal], x.type)


@lowers("STFT")
def _stft(
    x: Tensor,
    step: int,
    window: Tensor | None = None,
    frame_length: Size | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    require_alike(x, window)
    x = x.unsqueeze(2) if x.ndim == 2 else x  # as ONNX Runtime allows
    if frame_length is None:
        frame_length = window.shape[0] if window else x.shape[1]
    if x.ndim != 3 or min(step, frame_length) < 1 or (window and window.shape != (frame_length,)):
        raise ShapeError(f"frames of {frame_length} in steps of {step} do not fit its operands")
    frames = [part.windows(1, int(frame_length), step) for part in _parts(x)]
    return _signal([*_spectrum(frames, 2, onesided, window and ops.widened(window))], x.type)
