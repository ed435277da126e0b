"""Loading a program from a file that is not trusted."""

from __future__ import annotations

from torch.export import ExportedProgram

from fx_analysis._archive.attributes import check_attributes
from fx_analysis._archive.container import PROGRAM, Archive
from fx_analysis._archive.errors import NeedsTrust, inside
from fx_analysis._archive.program import decode
from fx_analysis._archive.tensors import read_examples, read_tensors
from fx_analysis._private import serde


def load_screened(archive: Archive) -> ExportedProgram:
    """Entries that the program does not need, such as compiled code, are never read."""
    if archive.is_legacy:
        raise NeedsTrust("its weights are a pickle, as torch 2.7 and earlier wrote them")
    data = archive.json(PROGRAM)
    with inside(PROGRAM):
        program = decode("ExportedProgram", data)
    examples = read_examples(archive)
    weights, constants = read_tensors(archive, "weights"), read_tensors(archive, "constants")
    check_attributes(program.graph_module, [*weights, *constants])
    loaded: ExportedProgram = (
        serde().ExportedProgramDeserializer().deserialize(program, weights, constants, examples)
    )
    return loaded
