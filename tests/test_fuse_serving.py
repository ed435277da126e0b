"""A fused Hugging Face model in the place of the original."""

import io
import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch import nn, randn

import irloom
from capture_checks import assert_fused_like, counting_exports, counting_plans_run, run_fused
from fuser_checks import Function, assert_like_eager, assert_same, fuse
from irloom._torch.regions.calling import region

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 99, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}

pytestmark = pytest.mark.filterwarnings("error:irloom ran")


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def bert():
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **SMALL)).eval()


def llama():
    config = transformers.LlamaConfig(num_hidden_layers=3, num_key_value_heads=2, **SMALL)
    return transformers.LlamaForCausalLM(config).eval()


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).eval()


def words(batch=2, length=7):
    ids = torch.randint(3, 99, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def events(call):
    with torch.profiler.profile(acc_events=True) as profile:
        call()
    return {event.name for event in profile.events()}


@pytest.fixture(scope="module")
def decoder():
    model = llama()
    return model, irloom.fuse(model, example_kwargs=words())


def test_the_default_cache_is_returned_and_then_updated_in_place(decoder):
    prompt, following, caches, logits = words(), words(2, 1)["input_ids"], [], []
    for run in decoder:
        caches.append(run(**prompt).past_key_values)
        output = run(input_ids=following, past_key_values=caches[-1])
        assert output.past_key_values is caches[-1]
        logits.append(output.logits)
    assert_same(*logits)
    assert_same(*([torch.cat([x.keys, x.values]) for x in cache.layers] for cache in caches))


def test_generate_gives_the_same_tokens_and_plans_nothing_for_each(decoder, monkeypatch):
    model, fused = decoder
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    with counting_exports() as export:
        for shape in [(1, 4), (2, 5), (3, 9)]:
            prompt = words(*shape)
            prompt["attention_mask"][0, :2] = 0
            assert_fused_like(fused.generate, model.generate, **prompt, **options)
    # One for any prompt and one for any step, but an older torch treats a batch of one apart.
    assert export.call_count <= (2 if torch.__version__ >= "2.13" else 4)
    assert "aten::mm" not in events(lambda: fused.generate(**prompt, **options))

    # A prompt and each step are one native call, which leaves no op between the layers.
    with counting_plans_run() as runs:
        fused.generate(**prompt, **options)
    assert len(runs) == options["max_new_tokens"]

    monkeypatch.setattr(region, "trace", None)
    assert fused.generate(**prompt, **options | {"min_new_tokens": 8, "max_new_tokens": 8}).numel()


def test_it_has_the_attributes_of_the_model_and_saves_as_it_does(decoder, tmp_path):
    model, fused = decoder
    assert isinstance(fused, irloom.FusedModule)
    assert isinstance(fused, type(model))
    assert (fused.config, fused.device, fused.dtype) == (model.config, model.device, model.dtype)
    fused.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(dict(loaded.state_dict()), dict(model.state_dict()))


def test_a_pipeline_takes_it_at_any_batch_size_and_length():
    letters = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
    tokenizer = transformers.BertTokenizer(vocab={x: n for n, x in enumerate(letters)})
    config = transformers.BertConfig(num_hidden_layers=1, **SMALL)
    model = transformers.BertForSequenceClassification(config).eval()
    fused = irloom.fuse(model, example_kwargs=dict(tokenizer(["a b", "c d"], return_tensors="pt")))
    texts, scores = ["a b c", "d", "e f g a b", "c c"], []
    for run in model, fused:
        classify = transformers.pipeline("text-classification", model=run, tokenizer=tokenizer)
        scores.append([each["score"] for each in classify(texts, batch_size=2)])
    assert scores[1] == pytest.approx(scores[0], abs=1e-5)
    assert "irloom::attention" in events(lambda: classify(texts, batch_size=2))


def test_other_keywords_neither_fail_nor_unfuse_later_calls():
    model, given = bert(), words()
    fused = irloom.fuse(model, example_kwargs=given)
    for _ in range(2):
        ours, theirs = (
            run(**given, output_hidden_states=True).hidden_states for run in (fused, model)
        )
        assert_same(ours, theirs)
    for call in (given, {**words(3, 9), "return_dict": True}):
        fused(**call)
        assert "aten::gelu" not in events(lambda call=call: fused(**call))
    assert sum(region.ops.count("gelu") * region.copies for region in fused.regions) == 1


def test_generate_runs_the_encoder_fused():
    config = transformers.T5Config(
        vocab_size=99, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2
    )
    model, prompt = transformers.T5ForConditionalGeneration(config).eval(), words()
    fused = irloom.fuse(model, example_kwargs={**prompt, "decoder_input_ids": prompt["input_ids"]})
    options = {"max_new_tokens": 1, "decoder_start_token_id": 0}
    assert_same(fused.generate(**prompt, **options), model.generate(**prompt, **options))
    assert "aten::linear" not in events(lambda: fused.generate(**prompt, **options))


def test_peft_switches_merges_and_generates():
    peft = pytest.importorskip("peft")
    config = transformers.LlamaConfig(num_hidden_layers=1, **SMALL)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    model, prompt = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora), words()
    model.add_adapter("other", lora)
    fused = irloom.fuse(model.eval(), example_kwargs=prompt)

    def check():
        assert_same(run_fused(fused, **prompt).logits, model(**prompt).logits)

    with counting_exports() as export:
        for change in (
            fused.merge_adapter,
            model.unmerge_adapter,
            lambda: fused.set_adapter("other"),
        ):
            change()
            check()
        with fused.disable_adapter():
            check()
        check()
    assert export.call_count == 3  # merged, with the other adapter, and with none
    assert_fused_like(fused.generate, model.generate, **prompt, max_new_tokens=1)


def test_threads_call_it_with_new_shapes_at_once():
    model = bert()
    fused, start = irloom.fuse(model, example_kwargs=words()), threading.Barrier(4)
    calls = [[words(1 + thread, 3 + thread + n) for n in range(4)] for thread in range(4)]
    results = {}

    def serve(thread):
        start.wait()
        with torch.no_grad():
            results[thread] = [fused(**call)[0] for call in calls[thread]]

    threads = [threading.Thread(target=serve, args=(n,)) for n in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert_same(
        [results[n] for n in range(4)], [[model(**call)[0] for call in own] for own in calls]
    )
    assert "unfused" not in fused.explain()


def test_its_forward_can_replace_the_original():
    model, x = mlp(), randn(4, 8)
    expected = model(x[:3])
    model.forward = irloom.fuse(model, (x,)).forward
    assert_same(model(x[:3]), expected)
    assert "aten::gelu" not in events(lambda: model(x[:3]))


def test_a_call_that_runs_unfused_warns_once_with_the_cause():
    model = Function(lambda x, flag: x.sin() * 2 if flag or x.sum() > 0 else x)
    fused = irloom.fuse(model, (randn(4), True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_like_eager(fused, model, randn(4), False, launches=False)
    (warning,) = (str(each.message) for each in caught if "irloom" in str(each.message))
    assert "data-dependent" in warning
    assert "irloom::sin_mul" in events(lambda: fused(randn(4), True))


@pytest.mark.parametrize("make", [fuse, lambda model, x: irloom.fuse(model, (x,), freeze=True)])
def test_it_is_saved_and_loaded(make):
    model, x, file = mlp(), randn(4, 8), io.BytesIO()
    torch.save(make(model, x), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_like_eager(loaded, model, x)
    assert loaded.kernels


def test_the_same_tensor_twice_takes_the_same_branch():
    model, x = Function(lambda q, k: q * 2 + 1 if q is k else q * 3 + k), randn(4)
    fused = irloom.fuse(model, (x, x))
    assert_same(fused(x, x), x * 2 + 1)
    assert_same(fused(x, x + 1), x * 3 + (x + 1))


@pytest.mark.filterwarnings("ignore:irloom ran")
def test_assigning_to_the_data_of_a_buffer_is_not_lost():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(4))

        def forward(self, x):
            self.total.data = self.total * 0.5 + x
            return self.total * 2 + 1

    fused, eager = irloom.fuse(Running(), (randn(4),)), Running()
    for _ in range(2):
        assert_like_eager(fused, eager, randn(4), launches=False)


PROCESS = """
import pathlib, sys, torch, irloom
from gpu_vectorize._runtime import executable
from gpu_vectorize._targets.cpu.native import jit

prepared = jit._compile

def counting(text, *rest):
    print("compiled" if '@"tile"' in text else "")
    return prepared(text, *rest)

jit._compile = counting
torch.set_grad_enabled(False)
path, x = pathlib.Path(sys.argv[1]), torch.randn(20, 8)
if path.exists():
    torch.export.export = executable.compile_plan = None
    fused, model = torch.load(path, weights_only=False)
    torch.testing.assert_close(fused(x), model(x))
else:
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))
    torch.save((irloom.fuse(model, (x,)), model), path)
"""


def test_a_second_process_neither_exports_nor_plans_nor_compiles(tmp_path):
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-W", "error:irloom ran", "-c", PROCESS, tmp_path / "fused.pt"]
    first, second = (subprocess.check_output(command, env=environment) for _ in range(2))
    assert b"compiled" in first
    assert b"compiled" not in second
