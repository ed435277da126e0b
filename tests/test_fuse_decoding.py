"""Decoding with a cache that grows in place, against eager in every way that a cache is used."""

import copy

import pytest
import torch

import irloom
from gpu_vectorize._runtime.profiling import Stopwatch

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("error:irloom ran")

SMALL = {"vocab_size": 99, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
SMALL |= {"num_hidden_layers": 2, "num_key_value_heads": 2, "initializer_range": 0.3}


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_same(expected, actual):
    """A cache that has room to grow has other strides than eager's."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def tokens(length, batch=2):
    return torch.randint(3, 99, (batch, length))


def pair(model):
    return model.eval(), irloom.fuse(model, (tokens(5),))


@pytest.fixture(scope="module")
def llama():
    return pair(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)))


def started(run, length=20):
    """A cache after a prompt and two steps."""
    torch.manual_seed(1)
    cache = run(tokens(length)).past_key_values
    steps(run, cache, 2)
    return cache


def steps(run, cache, count):
    return [run(tokens(1), past_key_values=cache).logits for _ in range(count)]


def contents(cache):
    return [(layer.keys, layer.values) for layer in cache.layers]


def addresses(cache):
    return tuple(x.untyped_storage().data_ptr() for layer in contents(cache) for x in layer)


def test_a_step_writes_only_its_own_keys_and_values(llama):
    _, fused = llama
    moved = []
    for length in 130, 330:
        cache = started(fused, length)
        before = addresses(cache)
        token = Stopwatch.current.set(watch := Stopwatch(tuple))
        steps(fused, cache, 1)
        Stopwatch.current.reset(token)
        moved.append(sum(work.nbytes for work in watch.laps))
        assert addresses(cache) == before
    per_token = sum(x[:, :, 0].nbytes for layer in contents(cache) for x in layer)
    assert per_token <= (moved[1] - moved[0]) / 200 < 1.2 * per_token  # one read, and a mask


def test_a_long_text_outgrows_its_room(llama):
    results, places = [], set()
    for run in llama:
        cache, logits = started(run), []
        for _ in range(80):
            logits += steps(run, cache, 1)
            places.add(cache.layers[0].keys.stride() if run is llama[1] else None)
        results.append((logits, contents(cache)))
    assert_same(*results)
    assert len(places - {None}) == 3


def test_the_room_holds_nothing_that_a_saved_cache_would_leak(llama):
    keys = started(llama[1]).layers[0].keys
    memory = torch.empty(0).set_(keys.untyped_storage())
    assert len(memory) > keys.numel() == memory.count_nonzero()


def kept_tensors(run, cache):
    kept = contents(cache)
    steps(run, cache, 1)
    for keys, _ in contents(cache):
        keys.zero_()
    return kept


def kept_views(run, cache):
    kept = [layer.keys[0] for layer in cache.layers], cache.layers[0].values.numpy()
    cache.crop(-3)
    steps(run, cache, 2)
    return kept[0], torch.from_numpy(kept[1])


def branches(run, cache):
    shallow = copy.copy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    caches = cache, shallow, copy.deepcopy(cache)
    return [steps(run, each, 2) for each in caches * 2], list(map(contents, caches))


def edited(run, cache):
    cache.layers[0].values[:, :, 3] = 5
    cache.reorder_cache(torch.tensor([1, 1]))
    return steps(run, cache, 2)


def continued(run, cache):
    return run(tokens(6), past_key_values=cache).logits, steps(run, cache, 2)


def in_inference_mode(run, cache):
    with torch.inference_mode():
        steps(run, cache, 2)
    steps(run, cache, 1)
    return cache.layers[0].keys.mul_(2)


@pytest.mark.parametrize(
    "use", [kept_tensors, kept_views, branches, edited, continued, in_inference_mode]
)
def test_a_cache_behaves_as_eagers_does(llama, use):
    results = []
    for run in llama:
        cache = started(run)
        results.append((use(run, cache), steps(run, cache, 1), contents(cache)))
    assert_same(*results)


def test_beams_and_padding(llama):
    prompt = tokens(9)
    mask = torch.ones_like(prompt)
    mask[0, :4] = 0
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0, "num_beams": 2}
    assert_same(*(run.generate(prompt, attention_mask=mask, **options) for run in llama))


def test_a_sliding_window_moves_along_its_memory():
    config = transformers.MistralConfig(sliding_window=12, **SMALL)
    results, places = [], set()
    for run in (runs := pair(transformers.MistralForCausalLM(config))):
        cache, logits = started(run, 5), []
        for _ in range(70):
            logits += steps(run, cache, 1)
            places.add(cache.layers[0].keys.storage_offset() if run is runs[1] else 0)
        results.append((logits, contents(cache)))
    assert_same(*results)
    if torch.__version__ >= "2.13":  # an older one asserts on the window's offset, so it is copied
        assert len(places) > 30


def test_a_frozen_decoder_holds_its_matrices_once(llama):
    model, prompt = llama[0], tokens(5)
    fused = irloom.fuse(model, (prompt,), freeze=True)
    assert_same(model(prompt).logits, fused(prompt).logits)
    assert fused.kernels
    recipes = fused._irloom[2].record.fuser.prepared._recipes.values()
    kept = sum(entry.array.nbytes for recipe in recipes for entry in recipe.entries.values())
    assert kept < model.lm_head.weight.nbytes / 4
