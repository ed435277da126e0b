"""`quantize=`, half-precision weights and torchao's, against eager."""

import copy
import gc
import io
import json
import pickle
import weakref

import pytest
import torch
import transformers
from torch import nn

import irloom
from fuser_checks import counting_launches
from irloom._cli import main
from irloom._torch.aten.layers import quantized
from irloom._torch.quantization.rounding import round_weight
from irloom._torch.quantization.weights import QuantizedWeight

pytestmark = pytest.mark.filterwarnings("error:irloom ran this call unfused")
ERRORS = {"int8": 0.02, "int4": 0.2}


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def mlp():
    return nn.Sequential(nn.Linear(70, 96), nn.GELU(), nn.Linear(96, 40, bias=False)).eval()


def error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return ((actual - expected).float().norm() / expected.float().norm()).item()


def run(fused, *args):
    with counting_launches() as counter:
        result = fused(*args)
    assert counter.called
    return result


def bits_of(module):
    weights = ((name, x) for name, x in module.named_parameters() if isinstance(x, QuantizedWeight))
    return {name: 8 if x.codes.dtype == torch.int8 else 4 for name, x in weights}


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_rounding_errs_less_than_the_scale_of_the_greatest_weight(bits, size):
    """That scale is how llama.cpp's Q8_0 and Q4_0 are defined."""
    weight = torch.distributions.StudentT(5).sample((300, 8, 32))
    weight[0] = 0
    peak = weight.gather(-1, weight.abs().argmax(-1, keepdim=True))
    scale = peak.abs() / 127 if bits == 8 else peak / -8
    plain = (weight / scale).nan_to_num().round().clamp(max=2 ** (bits - 1) - 1) * scale
    rounded = round_weight(weight.flatten(1) * size, bits)
    ours = quantized.dequantize(*rounded, 256, torch.float32) / size
    assert error(ours, weight.flatten(1)) < 0.98 * error(plain, weight)
    assert not ours[0].any()


@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize("is_exported", [False, True])
def test_a_quantised_copy(kind, is_exported):
    model, x = mlp(), torch.randn(9, 70)
    expected = model(x)
    if is_exported:
        fused = irloom.fuse(torch.export.export(model, (x,)), quantize=kind)
    else:
        fused = irloom.fuse(model, (x,), quantize=kind)
    actual = run(fused, x)
    assert ERRORS[kind] / 10 < error(actual, expected) < ERRORS[kind]
    assert not fused.unfused
    assert torch.equal(model(x), expected)

    weight = weakref.ref(model[0].weight.untyped_storage())
    del model
    gc.collect()
    assert weight() is None
    saved = pickle.dumps(fused)
    assert torch.equal(run(pickle.loads(saved), x), actual)
    assert torch.equal(run(copy.deepcopy(fused), x), actual)


def test_a_row_does_not_depend_on_its_batch():
    x = torch.randn(7, 70)
    fused = irloom.fuse(mlp(), (x,), quantize="int4")
    assert torch.equal(torch.cat([run(fused, part) for part in x.split([1, 2, 4])]), fused(x))


def test_weights_are_saved_as_integers_and_rounded_as_they_are_loaded():
    model, other, x = mlp(), mlp(), torch.randn(3, 70)
    fused = irloom.fuse(model, (x,), quantize="int4")
    before = run(fused, x)
    torch.save(fused.state_dict(), file := io.BytesIO())
    assert file.tell() < sum(each.nbytes for each in model.parameters()) / 3
    fused.load_state_dict(other.state_dict())
    assert error(run(fused, x), other(x)) < ERRORS["int4"]
    fused.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert torch.equal(run(fused, x), before)
    assert error(before, model(x)) < ERRORS["int4"]
    with pytest.raises(RuntimeError, match="cannot change a quantised weight"):
        fused[0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="cannot change a quantised weight"):
        fused[0].weight[3] = 0
    with pytest.raises(RuntimeError, match="cannot hold an infinity or a NaN"):
        fused[0].weight.copy_(torch.full((96, 70), torch.nan))
    assert torch.equal(run(fused, x), before)


def test_a_weight_takes_the_values_of_one_that_is_stored_transposed():
    matrices, shape = torch.randn(2, 32, 32), torch.Size([32, 32])
    target = QuantizedWeight(*round_weight(matrices[0], 8), shape, torch.float32, False)
    source = QuantizedWeight(*round_weight(matrices[1].T, 8), shape, torch.float32, True)
    assert error(target.copy_(source).dequantize(), matrices[1]) < ERRORS["int8"]


def test_a_quantised_model_takes_another_dtype():
    model, x = mlp(), torch.randn(3, 70)
    fused = irloom.fuse(model, (x,), quantize="int8")
    run(fused, x)
    assert error(run(fused.half(), x.half()), model(x).half()) < ERRORS["int8"]
    assert len(bits_of(fused)) == 2


def test_layers_that_cannot_be_rounded_stay():
    model = nn.Sequential(nn.Linear(31, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    model[2].weight[0, 0] = torch.inf
    assert bits_of(irloom.fuse(model, (torch.randn(2, 31),), quantize="int8")) == {"1.weight": 8}
    with pytest.raises(ValueError, match="quantize must be 'int8', 'int4' or None, not 'int3'"):
        irloom.fuse(model, (torch.randn(2, 31),), quantize="int3")


def test_any_other_use_of_a_weight_sees_its_floats():
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    x = torch.randn(2, 5, 32)
    fused = irloom.fuse(model, (x,), quantize="int8")
    assert len(bits_of(fused)) == 4
    assert 0 < error(run(fused, x), model(x)) < ERRORS["int8"]
    assert error(fused.linear1.weight.T[3], model.linear1.weight[:, 3]) < ERRORS["int8"]


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 1, "vocab_size": 99}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 1, "tie_word_embeddings": True}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).eval()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=99, n_embd=64, n_layer=1, n_head=2, tie_word_embeddings=False
    )
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize(
    ("make", "wide"), [(llama, ["embed_tokens", "k_proj", "v_proj"]), (gpt2, ["lm_head"])]
)
def test_a_decoder_keeps_more_bits_where_it_needs_them(make, wide):
    model, words = make(), torch.randint(99, (2, 6))
    fused = irloom.fuse(model, (words,), quantize="int4")
    assert [name.split(".")[-2] for name, bits in bits_of(fused).items() if bits == 8] == wide
    assert error(run(fused, words).logits, model(words).logits) < ERRORS["int4"]
    assert {x.reason for x in fused.unfused} <= {"a tensor is empty"}


class Spellings(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(50, 64), nn.Linear(64, 64)
        self.matrix = nn.Parameter(torch.randn(64, 64) / 8)

    def forward(self, words):
        x = self.linear(self.table(words)) @ self.matrix + self.matrix.mean(0)
        return x @ self.table.weight.T


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_a_program_has_its_weights_found_in_any_spelling(is_decomposed):
    model, words = Spellings(), torch.randint(50, (2, 3))
    program = torch.export.export(model, (words,))
    fused = irloom.fuse(program.run_decompositions() if is_decomposed else program, quantize="int8")
    assert [name for name, x in fused.named_parameters() if x.dtype == torch.float32] == [
        "linear.bias"
    ]
    assert error(run(fused, words), model(words)) < ERRORS["int8"]


def test_the_command(tmp_path, capsys):
    torch.export.save(torch.export.export(mlp(), (torch.randn(2, 70),)), path := tmp_path / "m.pt2")
    assert main(["fuse", str(path), "--quantize", "int4", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["original_bytes"] == 4 * (70 * 96 + 96 + 96 * 40)
    assert report["quantized_bytes"] == 18 * 3 * (96 + 40) + 4 * 96
    assert 0.02 < report["relative_error"] < ERRORS["int4"]
    (path := tmp_path / "m.onnx").write_bytes(b"")
    assert main(["fuse", str(path), "--quantize", "int8"]) == 2
    assert "--quantize takes a .pt2 file" in capsys.readouterr().err


@pytest.mark.parametrize("rows", [1, 9])
def test_float16_weights_are_packed_in_16_bits(rows):
    model, x = mlp().half(), torch.randn(rows, 70).half()
    fused = irloom.fuse(model, (x,), freeze=True)
    assert error(run(fused, x), model(x)) < 1e-3
    assert not fused.unfused
    recipes = fused._irloom[2].record.fuser.prepared._recipes.values()
    packed = sum(x.array.nbytes for recipe in recipes for x in recipe.entries.values())
    assert 1 <= packed / (model[0].weight.nbytes + model[2].weight.nbytes) < 1.5


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"]
)
def test_the_int8_weights_of_torchao(config):
    torchao = pytest.importorskip("torchao.quantization")
    model, x = mlp(), torch.randn(9, 70)
    torchao.quantize_(model, getattr(torchao, config)())
    fused = irloom.fuse(model, (x,), freeze=True)
    assert error(run(fused, x), model(x)) < 2e-3
    assert not fused.unfused
    torchao.quantize_(other := mlp(), getattr(torchao, config)())
    model.load_state_dict(other.state_dict())
    assert error(run(fused, x), other(x)) < 2e-3
    model[2].weight.scale = model[2].weight.scale * 2
    assert error(run(fused, x), model(x)) < 2e-3
