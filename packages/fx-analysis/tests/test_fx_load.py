import sys
import zipfile

import pytest
import torch

import fx_analysis as fa
from fx_exports import ORDINARY, assert_same_program
from fx_programs import export
from graph_protocol import InputError


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.pt2"
    torch.export.save(export(torch.sin, torch.ones(3)), path)
    return path


def edited(saved, path, old, new):
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(name, data.replace(old, new) if name.endswith("model.json") else data)


def test_any_file_name_loads(saved, tmp_path):
    path = tmp_path / "my modèl.bin"
    path.write_bytes(saved.read_bytes())
    program = fa.load(str(path))
    torch.testing.assert_close(program.module()(*program.example_inputs[0]), torch.ones(3).sin())


BAD_FILES = {
    "No such file": lambda saved, path: None,
    "Is a directory": lambda saved, path: path.mkdir(),
    "is empty": lambda saved, path: path.touch(),
    "truncated": lambda saved, path: path.write_bytes(saved.read_bytes()[:-100]),
    "not an exported program": lambda saved, path: path.write_text("hello"),
    "a torch.save or TorchScript file": lambda saved, path: torch.save({}, path),
    "an archive with no": lambda saved, path: zipfile.ZipFile(path, "w").close(),
    "cannot load the program": lambda saved, path: edited(saved, path, b'{"graph', b"{graph"),
    "mine.op": lambda saved, path: edited(saved, path, b"ops.aten.sin", b"ops.mine.op"),
    "absent.Batch": lambda s, path: edited(s, path, b"builtins.tuple", b"absent.Batch"),
    "more than 200 levels": lambda s, path: edited(s, path, b'{"graph', b"[" * 10**6),
}


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line_and_no_noise(cause, trust, saved, tmp_path, capfd, caplog):
    path = tmp_path / "bad.pt2"
    BAD_FILES[cause](saved, path)
    with pytest.raises(InputError) as caught:
        fa.load(path, trust)
    assert str(caught.value).startswith(f"{path}: ")
    assert cause in str(caught.value)
    assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")
    assert not caplog.records


def test_the_module_of_an_output_type_is_imported_only_with_trust(tmp_path, monkeypatch):
    (tmp_path / "fx_results.py").write_text(
        "import dataclasses, torch\n"
        "@dataclasses.dataclass\n"
        "class Result:\n"
        "    y: torch.Tensor\n"
        "torch.export.register_dataclass(Result, serialized_type_name='fx_results.Result')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    result = __import__("fx_results").Result
    torch.export.save(export(lambda x: result(x + 1), torch.ones(3)), tmp_path / "model.pt2")
    torch.utils._pytree._deregister_pytree_node(result)
    del sys.modules["fx_results"]
    with pytest.raises(InputError, match=r"fx_results\.Result.*out_spec.*trust=True"):
        fa.load(tmp_path / "model.pt2")
    assert "fx_results" not in sys.modules
    for trust in (True, False):  # the second time, this process has registered the type
        program = fa.load(tmp_path / "model.pt2", trust=trust)
        assert program.module()(torch.ones(3)).y.tolist() == [2, 2, 2]


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_export_needs_no_trust(name, tmp_path):
    torch.export.save(ORDINARY[name](), path := tmp_path / "model.pt2")
    assert_same_program(fa.load(path), torch.export.load(path))


def test_guards_and_shared_storage_are_kept(tmp_path):
    torch.export.save(ORDINARY["guards"](), path := tmp_path / "model.pt2")
    module = fa.load(path).module()
    assert module({"a b": torch.ones(10, 8)}).shape == (5, 16)
    with pytest.raises(AssertionError, match="Guard failed"):
        module({"a b": torch.ones(4, 8)})
    torch.export.save(ORDINARY["weights"](), path)
    weights = fa.load(path).state_dict
    weights["columns"].fill_(7)
    assert weights["table"].T[1:].eq(7).all()


def test_a_model_without_real_weights_takes_no_memory(tmp_path):
    with torch.device("meta"):
        program = torch.export.export(torch.nn.Linear(2**20, 2**20), (torch.ones(2**20),))
    torch.export.save(program, path := tmp_path / "model.pt2")
    assert fa.analyze(fa.load(path)).parameter_bytes == 4 * (2**40 + 2**20)


def test_oversized_json_is_refused_unread(saved, monkeypatch):
    monkeypatch.setattr("fx_analysis._archive.container.MOST_JSON_BYTES", 100)
    monkeypatch.setattr(zipfile.ZipFile, "open", None)
    with pytest.raises(InputError, match=r"larger than .* \(in models/model.json\)"):
        fa.load(saved)


def test_an_output_class_of_transformers_is_imported(tmp_path):
    pytest.importorskip("transformers")
    module, name = "transformers.models.dpr.modeling_dpr", "DPRReaderOutput"
    torch.export.save(export(lambda x: {"start_logits": -x}, torch.ones(1)), tmp_path / "a.pt2")
    old, new = (f'[1, {{\\"type\\": \\"{x}'.encode() for x in ("builtins.dict", f"{module}.{name}"))
    edited(tmp_path / "a.pt2", tmp_path / "b.pt2", old, new)
    assert module not in sys.modules
    result = fa.load(tmp_path / "b.pt2").module()(torch.ones(1))
    assert (type(result), result.start_logits.item()) == (getattr(sys.modules[module], name), -1)
