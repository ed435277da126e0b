"""Real architectures, against torch's own counter and the allocator's own record."""

from itertools import accumulate

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import fx_analysis as fa

transformers = pytest.importorskip("transformers")

# Costs do not depend on the weights' values, and further layers only repeat the first.
MODELS = {
    "gpt2": ({"n_layer": 2, "vocab_size": 1000, "use_cache": False}, (1, 128)),
    "bert": ({"num_hidden_layers": 2, "vocab_size": 1000}, (1, 128)),
    "resnet": ({"depths": [1, 1, 1, 1]}, (4, 3, 224, 224)),
}


def allocated_at_peak(function, x):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function(x)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return x.nbytes + max(accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_costs_match_a_real_run(name):
    options, shape = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **options)
    model = transformers.AutoModel.from_config(config).eval()
    x = torch.ones(shape, dtype=torch.long if len(shape) == 2 else torch.float32)
    program = torch.export.export(model, (x,))
    report = fa.analyze(program)

    # The counter skips the CPU's fused attention, but sees the same work as plain products.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(x)
    assert 2 * report.macs == counter.get_total_flops()
    assert report.parameter_bytes == sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    assert report.peak_bytes == pytest.approx(allocated_at_peak(program.module(), x), rel=0.1)
    assert report.peak_bytes == sum(tensor.nbytes for tensor in report.peak_tensors)
    assert report.macs == sum(node.macs for node in report.nodes)
    assert all(finding.severity == "warning" for finding in report.findings)
