- func: mylib::swiglu(Tensor self, Tensor gate, float beta=1.0) -> Tensor
  formula: self * gate / (1 + exp(-beta * gate))
