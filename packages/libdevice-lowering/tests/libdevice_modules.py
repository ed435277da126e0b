"""Small LLVM modules for the tests."""

import pytest
from llvmlite import ir

import libdevice_lowering as ld

F32, F64, I32 = ir.FloatType(), ir.DoubleType(), ir.IntType(32)


def _missing(find):
    try:
        find()
    except FileNotFoundError:
        return True
    return False


needs_libdevice = pytest.mark.skipif(_missing(ld.find_libdevice), reason="needs libdevice")
needs_ptxas = pytest.mark.skipif(_missing(ld.find_ptxas), reason="needs ptxas")


def llvm_type(name):
    return {"float32": F32, "float64": F64}.get(name) or ir.IntType(int(name.lstrip("uint")))


def start_kernel(module, name, count):
    """A builder inside a new kernel, and the kernel's `count` pointers."""
    pointers = [ir.PointerType(addrspace=1)] * count
    kernel = ir.Function(module, ir.FunctionType(ir.VoidType(), pointers), name)
    kernel.calling_convention = "ptx_kernel"
    return ir.IRBuilder(kernel.append_basic_block("entry")), kernel.args


def calling(*names):
    """A module with a kernel per function, which takes a pointer per input and per result."""
    module = ir.Module()
    for name in names:
        inputs, results = ld.functions[name].inputs, ld.functions[name].results
        builder, pointers = start_kernel(module, f"call{name}", len(inputs) + len(results))
        args = [
            builder.load(pointer, typ=llvm_type(each.type)) if each.role == "value" else pointer
            for each, pointer in zip(inputs, pointers, strict=False)
        ]
        values = ld.call(builder, name, args)
        values = values if len(results) > 1 else [values]
        for value, pointer in zip(values, pointers[len(inputs) :], strict=True):
            builder.store(value, pointer)
        builder.ret_void()
    return module


def kernel_text(expression, type="float", result=None, extra=""):
    """A kernel that stores `expression`, in which `%x` and `%y` are values of `type`."""
    return f"""
    {extra}
    define ptx_kernel void @k(ptr addrspace(1) %p, ptr addrspace(1) %q) {{
      %x = load {type}, ptr addrspace(1) %p
      %y = load {type}, ptr addrspace(1) %q
      %z = {expression}
      store {result or type} %z, ptr addrspace(1) %p
      ret void
    }}"""
