"""The notes that a node carries about where it came from. A program runs the same without them."""

from __future__ import annotations

import json
import re

import torch

from fx_analysis._archive.text import module_path, parse_json

_LAYER_OR_FUNCTION = re.compile(
    r"torch\.nn\.modules\.[a-z]+\.[A-Z]\w*|(torch\.nn\.functional|torch\._C\._nn|_operator)\.[a-z]\w*"
)


def screened_metadata(metadata: dict[str, str]) -> dict[str, str]:
    """Those notes that torch can read without looking anything up at the file's choice."""
    kept = {}
    for key, text in metadata.items():
        if key in ("custom", "from_node"):
            text = json.dumps(parse_json(text)).replace(r"\"\"\"", "'''")
        elif key == "nn_module_stack":
            module_path(text)  # `torch.export.unflatten` generates calls from these paths
        elif key == "source_fn_stack":
            if not all(_is_plain_source(each.partition(",")[2]) for each in text.split(";")):
                continue
        elif key not in ("stack_trace", "torch_fn"):
            continue
        # With FX_GRAPH_SHOW_META=1, generated code has the notes in a triple-quoted string.
        kept[key] = text.replace('"""', "'''")
    return kept


def _is_plain_source(name: str) -> bool:
    """torch follows the name of a source attribute by attribute, if it has one of four prefixes."""
    if not name.startswith(("torch", "_operator", "math", "#")):
        return True
    return bool(_LAYER_OR_FUNCTION.fullmatch(name)) or name.removeprefix("torch.") in vars(torch)
