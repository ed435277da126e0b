"""Every function of libdevice, with the signedness that CUDA declares and LLVM's types forget."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from graph_protocol import InputError
from graph_protocol._support import did_you_mean

PREFIX = "__nv_"

Role = Literal["value", "out", "array", "text"]


@dataclass(frozen=True)
class Parameter:
    """A parameter of a C function. `type` is spelled as NumPy does, such as `uint32`.

    Only a `value` is passed as it is. The others are pointers to `type`: the function writes one
    element through an `out`, and reads an `array` or a zero-terminated `text`.
    """

    type: str
    role: Role = "value"

    def __str__(self) -> str:
        return {"array": f"{self.type}[]", "text": "text"}.get(self.role, self.type)


@dataclass(frozen=True)
class Signature:
    """One libdevice function. Those that differ only in type share a `generic` name."""

    name: str
    generic: str
    parameters: tuple[Parameter, ...]
    returns: str | None

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        """The parameters that a caller supplies."""
        return tuple(parameter for parameter in self.parameters if parameter.role != "out")

    @property
    def results(self) -> tuple[str, ...]:
        """The type that is returned, if any, and then those written through pointers."""
        written = (parameter.type for parameter in self.parameters if parameter.role == "out")
        return (self.returns, *written) if self.returns else tuple(written)

    def __str__(self) -> str:
        results = ", ".join(self.results)
        if len(self.results) > 1:
            results = f"({results})"
        return f"{self.name}({', '.join(map(str, self.inputs))}) -> {results}"


TYPE_NAMES = {
    "i8": "int8",
    "u16": "uint16",
    "i32": "int32",
    "u32": "uint32",
    "i64": "int64",
    "u64": "uint64",
    "f32": "float32",
    "f64": "float64",
}
_ROLES: dict[str, Role] = {"&": "out", "*": "array", "$": "text"}

# C's pairs: `sin` is for float64 and `sinf` for float32. `F` stands for that type.
_PAIRS = {
    "F -> F": """
        acos acosh asin asinh atan atanh cbrt ceil cos cosh cospi cyl_bessel_i0 cyl_bessel_i1 erf
        erfc erfcinv erfcx erfinv exp exp10 exp2 expm1 fabs floor j0 j1 lgamma log log10 log1p log2
        logb nearbyint normcdf normcdfinv rcbrt rint round rsqrt sin sinh sinpi sqrt tan tanh tgamma
        trunc y0 y1""",
    "F F -> F": "atan2 copysign fdim fmax fmin fmod hypot nextafter pow remainder rhypot",
    "F F F -> F": "fma norm3d rnorm3d",
    "F F F F -> F": "norm4d rnorm4d",
    "F i32 -> F": "ldexp powi scalbn",
    "i32 F -> F": "jn yn",
    "F -> i32": "ilogb",
    "F -> i64": "llrint llround",
    "F &F &F ->": "sincos sincospi",
    "F &i32 -> F": "frexp",
    "F &F -> F": "modf",
    "F F &i32 -> F": "remquo",
    "i32 *F -> F": "norm rnorm",
    "$i8 -> F": "nan",
}

# The rest, as `name` or `name=generic`. A `?` stands for each of the four rounding modes.
_SINGLES = {
    "f32 -> f32": """
        fast_cosf=fast_cos fast_exp10f=fast_exp10 fast_expf=fast_exp fast_log10f=fast_log10
        fast_log2f=fast_log2 fast_logf=fast_log fast_sinf=fast_sin fast_tanf=fast_tan
        fast_tanhf=fast_tanh frcp_?=rcp_? frsqrt_rn=rsqrt_rn fsqrt_?=sqrt_? saturatef=saturate""",
    "f64 -> f64": "drcp_?=rcp_? dsqrt_?=sqrt_? rcp64h",
    "f32 f32 -> f32": """
        fadd_?=add_? fdiv_?=div_? fmul_?=mul_? fsub_?=sub_? fast_fdividef=fast_fdivide
        fast_powf=fast_pow""",
    "f64 f64 -> f64": "dadd_?=add_? ddiv_?=div_? dmul_?=mul_? dsub_?=sub_?",
    "f32 f32 f32 -> f32": "fmaf_?=fma_? fmaf_ieee_?=fma_ieee_?",
    "f64 f64 f64 -> f64": "fma_?",
    "f32 &f32 &f32 ->": "fast_sincosf=fast_sincos",
    "f32 -> i32": """
        finitef=isfinite isinff=isinf isnanf=isnan signbitf=signbit float2int_? float_as_int""",
    "f64 -> i32": """
        isfinited=isfinite isinfd=isinf isnand=isnan signbitd=signbit double2int_? double2hiint
        double2loint""",
    "f32 -> u16": "float2half_rn",
    "f32 -> u32": "float2uint_? float_as_uint",
    "f32 -> i64": "float2ll_?",
    "f32 -> u64": "float2ull_?",
    "f64 -> f32": "double2float_?",
    "f64 -> u32": "double2uint_?",
    "f64 -> i64": "double2ll_? double_as_longlong",
    "f64 -> u64": "double2ull_?",
    "u16 -> f32": "half2float",
    "i32 -> f32": "int2float_? int_as_float",
    "u32 -> f32": "uint2float_? uint_as_float",
    "i64 -> f32": "ll2float_?",
    "u64 -> f32": "ull2float_?",
    "i32 -> f64": "int2double_rn",
    "u32 -> f64": "uint2double_rn",
    "i64 -> f64": "ll2double_? longlong_as_double",
    "u64 -> f64": "ull2double_?",
    "i32 i32 -> f64": "hiloint2double",
    "i32 -> i32": "abs clz ffs",
    "u32 -> i32": "popc",
    "u32 -> u32": "brev",
    "i64 -> i32": "clzll=clz ffsll=ffs",
    "u64 -> i32": "popcll=popc",
    "i64 -> i64": "llabs=abs",
    "u64 -> u64": "brevll=brev",
    "i32 i32 -> i32": "hadd max min mul24 mulhi rhadd",
    "u32 u32 -> u32": "uhadd=hadd umax=max umin=min umul24=mul24 umulhi=mulhi urhadd=rhadd",
    "i64 i64 -> i64": "llmax=max llmin=min mul64hi=mulhi",
    "u64 u64 -> u64": "ullmax=max ullmin=min umul64hi=mulhi",
    "i32 i32 u32 -> u32": "sad",
    "u32 u32 u32 -> u32": "byte_perm usad=sad",
}


def _signature(name: str, generic: str, types: str) -> Signature:
    takes, gives = types.split("->")
    parameters = tuple(
        Parameter(TYPE_NAMES[word.lstrip("&*$")], _ROLES.get(word[0], "value"))
        for word in takes.split()
    )
    return Signature(PREFIX + name, generic, parameters, TYPE_NAMES.get(gives.strip()))


def _signatures() -> Iterator[Signature]:
    for types, names in _PAIRS.items():
        for name in names.split():
            yield _signature(f"{name}f", name, types.replace("F", "f32"))
            yield _signature(name, name, types.replace("F", "f64"))
    for types, entries in _SINGLES.items():
        for entry in entries.split():
            for mode in ("rn", "rz", "rd", "ru") if "?" in entry else ("",):
                name, _, generic = entry.replace("?", mode).partition("=")
                yield _signature(name, generic or name, types)


functions: Mapping[str, Signature] = MappingProxyType(
    {signature.name: signature for signature in sorted(_signatures(), key=lambda s: s.name)}
)


def named(name: str) -> Signature:
    """The function with exactly this name."""
    if name not in functions:
        close = did_you_mean(PREFIX + name.removeprefix(PREFIX), functions)
        raise InputError(f"libdevice has no function {name!r}{close}")
    return functions[name]
