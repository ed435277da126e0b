"""Transformers' model types, built small from their configs, fused and raced against eager.

It fails if one gives other results or is slower. Arguments pick model types by name.
"""

import argparse
import contextlib
import inspect
import math
import sys
import time
import warnings
from collections import Counter

import torch
import transformers
from torch.utils import _pytree as pytree
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import irloom
from graph_protocol import InputError

# Each size, under the names that configs have for it.
SIZES = {
    128: "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim",
    256: """intermediate_size ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim
        shared_expert_intermediate_size""",
    4: """num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads num_local_experts num_experts n_routed_experts""",
    2: """num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers
        decoder_layers num_experts_per_tok""",
    32: "head_dim d_kv rotary_dim",
    64: "moe_intermediate_size",
    1000: "vocab_size",
}
MOST_WEIGHTS, TOKENS = 40_000_000, 48
NOISE = 0.95  # a speed above this counts as level


def small_config(name):
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    options = {
        key: size
        for size, keys in SIZES.items()
        for key in keys.split()
        if type(defaults.get(key)) is int
    }
    options |= {
        key: 1 for key in ("pad_token_id", "bos_token_id", "eos_token_id") if key in defaults
    }
    return transformers.AutoConfig.for_model(name, **options)


def example_inputs(model):
    config, takes = model.config, inspect.signature(model.forward).parameters
    inputs = {}
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = side if isinstance(side, list | tuple) else (side, side)
        inputs["pixel_values"] = torch.randn(1, getattr(config, "num_channels", 3), *sides)
    elif model.main_input_name == "input_values":
        inputs["input_values"] = torch.randn(1, 8000)
    else:
        inputs["input_ids"] = torch.randint(3, 20, (2, TOKENS))
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(3, 20, (2, TOKENS // 2))
    return inputs


def build(name):
    """The model and its inputs, or None if these sizes and inputs do not suit its type."""
    with contextlib.suppress(Exception):
        config = small_config(name)
        with torch.device("meta"):
            if transformers.AutoModel.from_config(config).num_parameters() > MOST_WEIGHTS:
                return None
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
        inputs = example_inputs(model)
        model(**inputs)
        return model, inputs
    return None


def first_result(model, inputs):
    torch.manual_seed(0)
    return pytree.tree_leaves(model(**inputs))[0]


def speedup(eager, fused):
    """By the best of some calls, which the two make in turns."""
    best = {eager: math.inf, fused: math.inf}
    for call in [eager, fused] * 7:
        start = time.perf_counter()
        call()
        best[call] = min(best[call], time.perf_counter() - start)
    return best[eager] / best[fused]


def judge(name):
    """A verdict, and the details."""
    if not (built := build(name)):
        return "unbuilt", ""
    model, inputs = built
    try:
        fused = irloom.fuse(model, example_kwargs=inputs)
    except InputError as error:
        return "untraced", str(error).partition("\n")[0]
    actual, expected = first_result(fused, inputs), first_result(model, inputs)
    if (error := (actual - expected).norm()) > 1e-3 * expected.norm():
        return "WRONG", f"off by {error / expected.norm():.1e}"
    speed = speedup(lambda: model(**inputs), lambda: fused(**inputs))
    left = ", ".join(sorted({each.op for each in fused.unfused}))
    return "SLOWER" if speed < NOISE else "fused", f"{speed:.2f}x  {left}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODEL_MAPPING_NAMES))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_grad_enabled(False)
    tally = Counter()
    for name in parser.parse_args().names:
        verdict, details = judge(name)
        tally[verdict] += 1
        print(verdict, name, details, sep="  ", flush=True)
    print(", ".join(f"{count} {verdict.lower()}" for verdict, count in tally.items()))
    sys.exit(tally["WRONG"] + tally["SLOWER"] > 0)


if __name__ == "__main__":
    main()
