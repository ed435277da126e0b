"""NumPy's inner loops as kernel IR, for the Python front end and the operators of models."""

from gpu_vectorize._functions.loops.floats import FLOAT, widened
from gpu_vectorize._functions.loops.integers import INTEGER
from gpu_vectorize._ir import Value


def call_ufunc(name: str, *operands: Value) -> Value:
    """NumPy's ufunc of this name, on integers or floats whose type is also that of the result."""
    type_ = operands[0].type
    loops = FLOAT if type_.kind == "float" else INTEGER
    result: Value = loops[name](*map(widened, operands))
    return result.cast(type_)


def frexp(x: Value) -> tuple[Value, Value]:
    """The mantissa and the exponent."""
    parts: tuple[Value, Value] = FLOAT["frexp"](x)
    return parts
