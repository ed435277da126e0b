- func: formulas::swiglu(Tensor self, Tensor gate, float beta=1.0) -> Tensor
  formula: self * gate / (1 + exp(-beta * gate))

- func: formulas::axpy.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
  formula: self + alpha * other
- func: formulas::axpy.Scalar(Tensor self, Scalar other) -> Tensor
  formula: self + other

- func: formulas::power(Tensor self, Tensor exponent) -> Tensor
  formula: self ** exponent

- func: formulas::wave(Tensor self) -> Tensor
  formula: log(self) * sin(self) if self > 0 else tanh(self)

- func: formulas::gated(Tensor self, Tensor gate) -> Tensor
  formula: logaddexp(self, gate) * sigmoid(gate) + relu(self)

- func: formulas::above(float threshold, Tensor self) -> Tensor
  formula: self > threshold

- func: formulas::mix(Tensor self, Tensor other, int shift) -> Tensor
  formula: (self ^ other >> shift) // 3 % 5

- func: formulas::split(Tensor self, Tensor? bias=None) -> (Tensor, Tensor)
  formula: (sqrt(self) + detach(self * self), self * self if bias is None else self * bias * bias)

# Keywords, macros and the names that generated code uses.
- func: formulas::delete(Tensor new, Tensor from, float lambda=0.5, int errno=2, bool math=True, str note="\"*/ \\\n#error {}", *, float NAN=3, Tensor where) -> Tensor
  formula: |
    new * lambda + from * errno  # */ ??/ \
      + (NAN if math else where)
