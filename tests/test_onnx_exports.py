"""Architectures as torch exports them, run from ONNX with no fallback."""

import pytest
import torch

from onnx_analysis.runtime import InferenceSession
from onnx_runtime_checks import assert_same, kernels

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

MODELS = {
    "resnet": ({"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}, "Conv_Add_Relu"),
    "vit": (
        {
            "hidden_size": 24,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "intermediate_size": 40,
            "image_size": 64,
        },
        "attention",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_image_model_at_any_batch_size(name):
    options, kernel = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **options)
    model, images = (
        transformers.AutoModelForImageClassification.from_config(config).eval(),
        torch.randn(3, 3, 64, 64),
    )
    exported = torch.onnx.export(model, (images,), dynamic_shapes=[{0: "batch"}], verbose=False)
    session = InferenceSession(exported.model_proto, fallback=False)
    for batch in images, images[:1]:
        assert_same(
            session.run(None, {"pixel_values": batch.numpy()}),
            [model(batch).logits.detach().numpy()],
        )
    assert kernel in [each.name for each in kernels(session)]
