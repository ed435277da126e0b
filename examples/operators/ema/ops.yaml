# An exponential moving average along one dimension: y[t] = decay * y[t - 1] + (1 - decay) * x[t].

- func: series::ema(Tensor self, float decay, int dim=-1, *, bool reverse=False) -> Tensor
  structured_delegate: ema.out

- func: series::ema_(Tensor(a!) self, float decay, int dim=-1, *, bool reverse=False) -> Tensor(a!)
  structured_delegate: ema.out

- func: series::ema.out(Tensor self, float decay, int dim=-1, *, bool reverse=False, Tensor(a!) out) -> Tensor(a!)
  structured: True
  precomputed:
    - dim -> int outer, int length, int inner
  dispatch:
    CPU: ema_out_cpu
    CUDA: ema_out_cuda
