# These join the example's entries. Between them they take every kind of argument.

- func: series::describe(Tensor self, Tensor? weight, Tensor[] others, Tensor?[] holes, Scalar? class=None, int[2] NULL=3, int[]? errno=None, float[]? scales=None, bool[2] flags=[True,False], SymInt size=4, *, str lambda="a\"\\\n*/ {}'''", ScalarType? dtype=long) -> (Tensor numbers, Tensor text)
  structured_delegate: describe.values
- func: series::describe.values(Tensor self, Tensor? weight, Tensor[] others, Tensor?[] holes, Scalar? class=None, int[2] NULL=3, int[]? errno=None, float[]? scales=None, bool[2] flags=[True,False], SymInt size=4, *, str lambda="a\"\\\n*/ {}'''", ScalarType? dtype=long, Tensor(a!) numbers, Tensor(b!) text) -> (Tensor(a!), Tensor(b!))
  structured: True
  precomputed:
    - others -> int count
    - Tensor kept, DimVector shape

- func: series::new.Tensor(Tensor self, Tensor other) -> Tensor
  structured_delegate: new.Tensor_out
  tags: nondeterministic_bitwise
- func: series::new_.Tensor(Tensor(a!) self, Tensor other) -> Tensor(a!)
  structured_delegate: new.Tensor_out
- func: series::new.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)
  structured: True
  structured_inherits: TensorIteratorBase
  tags: [pointwise, out]
  dispatch:
    CPU, CUDA: new_product

- func: series::new.Scalar(Tensor self, Scalar other) -> Tensor
  structured_delegate: new.Scalar_out
- func: series::new.Scalar_out(Tensor self, Scalar other, *, Tensor(a!) out) -> Tensor(a!)
  structured: True
