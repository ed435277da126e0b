import sys
import zipfile

import pytest
import torch

import fx_analysis as fa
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
    "absent.Batch, which": lambda s, path: edited(s, path, b"builtins.tuple", b"absent.Batch"),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line_and_no_noise(cause, saved, tmp_path, capfd, caplog):
    path = tmp_path / "bad.pt2"
    BAD_FILES[cause](saved, path)
    with pytest.raises(InputError) as caught:
        fa.load(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert cause in str(caught.value)
    assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")
    assert not caplog.records


def test_the_module_of_an_output_type_is_imported(tmp_path, monkeypatch):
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
    assert fa.load(tmp_path / "model.pt2").module()(torch.ones(3)).y.tolist() == [2, 2, 2]
