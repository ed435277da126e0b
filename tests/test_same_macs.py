"""One model costs the same MACs whether it is exported to FX or to ONNX."""

import pytest
import torch
from torch import nn

import fx_analysis as fa
import onnx_analysis as oa

pytest.importorskip("onnxscript")


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.cheap = nn.Linear(8, 8)
        self.costly = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 8))

    def forward(self, x):
        return torch.cond(x.sum() > 0, self.cheap, self.costly, (x,))


MODELS = {
    "convolutions": (
        nn.Sequential(
            nn.Conv2d(3, 8, 3, stride=2),
            nn.Conv2d(8, 8, 3, groups=4, padding=1),
            nn.ConvTranspose2d(8, 2, 2, stride=2),
            nn.Flatten(),
            nn.Linear(2 * 14 * 14, 5),
        ),
        (2, 3, 16, 16),
    ),
    "transformer": (nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), (2, 7, 16)),
    "recurrent": (nn.LSTM(8, 6, bidirectional=True), (5, 2, 8)),
    "branches": (Branches(), (3, 8)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("model", "shape"), MODELS.values(), ids=MODELS)
def test_fx_and_onnx_agree(model, shape, tmp_path):
    program = torch.export.export(model.eval(), (torch.ones(shape),))
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    macs = fa.analyze(program).macs
    assert macs > 0
    report = oa.analyze(oa.load(tmp_path / "model.onnx"))
    assert report.macs == macs
    assert costly_layers(report) == costly_layers(fa.analyze(program))


def costly_layers(report):
    return {(row.name, row.macs) for row in report.scopes if row.kind == "module" and row.macs}
