"""A file that is not trusted runs no code. Each probe would only set an environment variable."""

import collections
import contextlib
import copy
import io
import json
import os
import sys
import zipfile

import pytest
import torch

import fx_analysis as fa
from fx_analysis._archive import program as screen
from fx_exports import ORDINARY
from fx_programs import export
from graph_protocol import InputError

PROGRAM, EXAMPLES = "models/model.json", "data/sample_inputs/model.pt"
WEIGHTS = "data/weights/model_weights_config.json"
MARK = "__import__('os').environ.update(PT2_PROBE='1')"
# The same without quotes, so that it can stand after a string of either kind.
BARE = f"exec(bytes({list(MARK.encode())}))"


class Mark:
    def __reduce__(self):
        return exec, (MARK,)


@pytest.fixture(autouse=True)
def probe(tmp_path, monkeypatch):
    monkeypatch.setenv("PT2_PROBE", "0")
    (tmp_path / "pt2_probe.py").write_text(f"{MARK}\nProbe = list")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("pt2_probe", None)


@pytest.fixture(scope="module")
def original():
    torch.export.save(ORDINARY["everything"](), file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        entries = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return {name: json.loads(x) if name.endswith(".json") else x for name, x in entries.items()}


@pytest.fixture
def entries(original):
    return copy.deepcopy(original)


def written(entries, folder):
    with zipfile.ZipFile(path := folder / "probe.pt2", "w") as archive:
        for name, data in entries.items():
            archive.writestr(f"probe/{name}", data if isinstance(data, bytes) else json.dumps(data))
    return path


def use(path, trust=False):
    fa.load(path, trust).module().forward({"x": torch.ones(6, 4)}, 2, "tanh", 0.5, None)


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def replace(entries, old, new):
    for name in (PROGRAM, WEIGHTS):
        entries[name] = json.loads(json.dumps(entries[name]).replace(old, json.dumps(new)[1:-1]))


def graph(entries):
    return entries[PROGRAM]["graph_module"]["graph"]


def signature(entries):
    return entries[PROGRAM]["graph_module"]["module_call_graph"][0]["signature"]


def size(text):
    def change(entries):
        graph(entries)["tensor_values"]["batch_x"]["sizes"][0]["as_expr"]["expr_str"] = text

    return change


def guard(text):
    return lambda entries: entries[PROGRAM]["guards_code"].append(text)


def output(kind, context):
    def change(entries):
        spec = json.loads(signature(entries)["out_spec"])
        spec[1].update(type=kind, context=context)
        signature(entries)["out_spec"] = json.dumps(spec)

    return change


def constant_input(kind, value):
    def change(entries):
        (argument,) = (each for each in graph(entries)["inputs"] if kind in each)
        argument[kind] = value

    return change


def pickled_weight(entries):
    payload = entries[WEIGHTS]["config"]["layer.bias"]
    payload["use_pickle"] = True
    entries[f"data/weights/{payload['path_name']}"] = pickled(Mark())


def example_key(entries):
    (batch, count), keywords = torch.load(io.BytesIO(entries[EXAMPLES]))
    entries[EXAMPLES] = pickled((({f'"+str({BARE})+"': batch["x"]}, count), keywords))


def keyword(entries):
    signature(entries)["in_spec"] = signature(entries)["in_spec"].replace(
        "mode", f"mode' if not {BARE} else '"
    )


ENUM = {"__enum__": True, "fqn": "pt2_probe:Probe", "name": "x"}
FACTORY = {"default_factory_module": "pt2_probe", "default_factory_name": "Probe"}
# Each of these does run when torch's own loader reads it.
PROBES = {
    "example inputs": lambda entries: entries.update({EXAMPLES: pickled((Mark(),))}),
    "a key of the example inputs": example_key,
    "a weight": pickled_weight,
    "a size": size(f"{MARK} or 6"),
    "a string in a size": size(f"Max({MARK + ' or 6'!r}, Integer(1))"),
    "a guard": guard(f"{MARK} is None"),
    "a key in a guard": guard(f"""L['batch']['x'].size()[0] or L['"+str({BARE})+"']"""),
    "an input's name": lambda entries: replace(entries, "batch_x", f"*_, x={MARK}"),
    "a weight's name": lambda entries: replace(entries, "layer.bias", f'0"*(not {BARE})+"'),
    "an argument's name": lambda entries: signature(entries)["forward_arg_names"].append(
        f"x={MARK}"
    ),
    "a keyword": keyword,
    "a string input": constant_input("as_string", f"' or str({BARE}) or '"),
    "a string in an int's place": constant_input("as_int", f"' or str({BARE}) or '"),
    "an enum among keys": output("builtins.dict", json.dumps([ENUM, "b"])),
    "a defaultdict": output("collections.defaultdict", FACTORY | {"dict_context": ["a", "b"]}),
    "an output type": output("pt2_probe.Probe", "null"),
    "an operator's package": lambda entries: replace(entries, "aten.gelu", "pt2_probe.gelu"),
}


@pytest.mark.parametrize("part", PROBES)
def test_what_would_run_is_refused(part, entries, tmp_path):
    PROBES[part](entries)
    path = written(entries, tmp_path)
    with pytest.raises(InputError, match=r"\(in (models|data)/"):
        use(path)
    assert os.environ["PT2_PROBE"] == "0"
    if torch.__version__ < "2.15":  # a later one may close some of these itself
        with contextlib.suppress(Exception):
            use(path, trust=True)
        assert os.environ["PT2_PROBE"] == "1"


def leaves(data, field=()):
    """Each container, key and field of some JSON, where the items of a list are one field."""
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        inner = (*field, key)[-2:] if isinstance(key, str) else field
        if isinstance(value, dict | list):
            yield from leaves(value, inner)
        else:
            yield data, key, inner


def test_code_in_any_field_is_refused_or_stays_text(entries, tmp_path):
    code = f'{BARE} or \'{BARE}\' """+str({BARE})+"""\n{BARE}'
    fields = {field: (owner, key) for owner, key, field in leaves(entries[PROGRAM])}
    loaded = set()
    for field, (owner, key) in fields.items():
        before, owner[key] = owner[key], code
        with contextlib.suppress(InputError, RuntimeError):  # an operator refuses its option
            use(written(entries, tmp_path))
            loaded.add(field[-1])
        owner[key] = before
    assert os.environ["PT2_PROBE"] == "0"
    assert len(fields) > 50
    assert loaded <= {"stack_trace", "torch_fn", "source_fn_stack", "torch_version"}


def test_notes_stay_text_where_torch_puts_them_in_code(entries, tmp_path, monkeypatch):
    monkeypatch.setenv("FX_GRAPH_SHOW_META", "1")
    graph(entries)["nodes"][-1]["metadata"]["stack_trace"] = f'"""+str({BARE})+"""'
    use(written(entries, tmp_path))
    assert os.environ["PT2_PROBE"] == "0"


def test_the_text_of_a_field_without_a_rule_is_refused(entries, tmp_path, monkeypatch):
    monkeypatch.delitem(screen._RULES, "ExportedProgram.torch_version")
    monkeypatch.setattr(screen, "_fields", screen._fields.__wrapped__)
    with pytest.raises(InputError, match=r"not known to be harmless \(.* at torch_version\)"):
        fa.load(written(entries, tmp_path))


@pytest.mark.parametrize(
    "target",
    [
        "torch.ops.aten.from_file.default",
        "torch.ops.aten.save.default",
        "torch.ops.aten.manual_seed.default",
        "torch.ops.aten._print.default",
        "torch.ops.aten._cufft_set_plan_cache_max_size.default",
        "torch.ops.debugprims.load_tensor.default",
        "torch.ops.higher_order.aoti_call_delegate",
        "torch.ops.load_library",
        "torch.load",
        "torch.os.putenv",
        "torch._C._set_grad_enabled",
        "_operator.attrgetter",
        "#extension:operator",
    ],
)
@pytest.mark.parametrize("as_argument", [False, True])
def test_only_tensor_operators_are_called(target, as_argument, entries, tmp_path):
    node = graph(entries)["nodes"][1]
    if as_argument:
        node["inputs"][0]["arg"] = {"as_operator": target}
    else:
        node["target"] = target
    with pytest.raises(InputError, match=rf"{target}.*nodes\[1\].*trust=True or --trust"):
        fa.load(written(entries, tmp_path))


@pytest.mark.parametrize(
    "name",
    ["__class__.x", "graph.x", "layer._modules", "layer.weight.apply_", "true_graph_0.to_folder"],
)
def test_a_weights_name_cannot_lead_to_a_method(name, entries, tmp_path):
    replace(entries, "layer.bias", name)
    with pytest.raises(InputError, match="something other than a weight"):
        fa.load(written(entries, tmp_path))


@pytest.mark.parametrize(
    "change",
    [
        size("Pow(Integer(9), Pow(Integer(9), Integer(9)))"),
        size("Pow(Pow(Integer(9), Integer(60)), Integer(60))"),
        guard("9 ** 9 ** 9 > 0"),
        guard("1 << 99999999999 > 0"),
        guard("-" * 90_000 + "1"),
        lambda entries: entries[PROGRAM]["range_constraints"].update({"u" + "9" * 15: {}}),
    ],
)
def test_what_would_never_finish_is_refused(change, entries, tmp_path):
    change(entries)
    with pytest.raises(InputError, match=r"\(in models/model.json, at"):
        fa.load(written(entries, tmp_path))


def test_example_inputs_are_plain_and_finite(entries, tmp_path, monkeypatch):
    cycle, wide = [], []
    cycle.append(cycle)
    for _ in range(60):
        wide = [wide, wide]
    monkeypatch.setattr("fx_analysis._archive.tensors._MOST_EXAMPLE_ITEMS", 1000)
    for value, cause in [(cycle, "levels"), (wide, "items"), (collections.Counter(), "Counter")]:
        entries[EXAMPLES] = pickled(((value,), {}))
        with pytest.raises(InputError, match=cause):
            fa.load(written(entries, tmp_path))


def test_a_weight_cannot_reach_past_its_bytes(entries, tmp_path):
    entries[WEIGHTS]["config"]["layer.bias"]["tensor_meta"]["storage_offset"] = {"as_int": 1}
    with pytest.raises(InputError, match="out of bounds"):
        fa.load(written(entries, tmp_path))


def test_entries_that_the_program_does_not_need_are_not_read(entries, tmp_path):
    entries["data/aotinductor/model/model.so"] = b"torch would try to load this"
    entries["data/weights/model.pt"] = pickled(Mark())  # which torch prefers to the raw weights
    entries["models/other.json"] = entries[PROGRAM]
    entries["data/sample_inputs/other.pt"] = pickled(Mark())
    entries["data/sample_inputs/MODEL.pt"] = pickled(Mark())  # torch's zip reader ignores case
    use(written(entries, tmp_path))
    assert os.environ["PT2_PROBE"] == "0"


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_two_entries_of_one_name_are_refused(entries, tmp_path):
    with zipfile.ZipFile(path := written(entries, tmp_path), "a") as archive:
        archive.writestr(f"probe/{EXAMPLES}", pickled(Mark()))
    with pytest.raises(InputError, match=f"several entries named 'probe/{EXAMPLES}'"):
        fa.load(path)


def test_a_custom_operator_needs_trust_even_if_it_is_registered(tmp_path):
    @torch.library.custom_op("fx_load::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    torch.export.save(export(twice, torch.ones(1)), path := tmp_path / "model.pt2")
    with pytest.raises(InputError, match=r"custom operator 'torch\.ops\.fx_load\.twice\.default'"):
        fa.load(path)
    assert fa.load(path, trust=True).module()(torch.ones(1)).item() == 2
