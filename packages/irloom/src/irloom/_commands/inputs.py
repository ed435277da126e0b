"""The file of inputs that `--inputs` names, which means the same to every command."""

from __future__ import annotations

import argparse
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from graph_protocol import InputError
from graph_protocol._support import did_you_mean

if TYPE_CHECKING:
    import numpy as np

Arrays: TypeAlias = "dict[str, np.ndarray[Any, Any]]"
# For each input of a model, in order. None takes an array as it is.
Dtypes: TypeAlias = "Mapping[str, np.dtype[Any] | None]"


def add_inputs_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inputs", type=Path, metavar="FILE", help="an .npz file with arrays for the inputs"
    )


def read_arrays(path: Path | None) -> Arrays:
    import numpy as np

    if path is None:
        return {}
    with path.open("rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file))
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise InputError(f"{path} is not an .npz file of plain arrays: {error}") from error
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"{path} is not an .npz file of plain arrays: it holds {name!r}")
    return arrays


def by_name(arrays: Arrays, names: Sequence[str]) -> Arrays:
    """The arrays that `np.savez` was given without names take those of the inputs, in order."""
    places = {f"arr_{n}": name for n, name in enumerate(names) if f"arr_{n}" not in names}
    for place, name in places.items():
        if place in arrays and name in arrays:
            raise InputError(f"--inputs has the input {name!r} twice: by name, and as {place}")
    return {places.get(name, name): array for name, array in arrays.items()}


def fitted(arrays: Arrays, dtypes: Dtypes) -> Arrays:
    """The arrays under the names of a model's inputs, and with their types."""
    arrays = by_name(arrays, list(dtypes))
    for name in arrays:
        if name not in dtypes:
            hint = did_you_mean(name, dtypes) or f"; it takes {', '.join(map(repr, dtypes))}"
            raise InputError(f"--inputs has {name!r}, which is no input of the model{hint}")
    return {name: _converted(name, array, dtypes[name]) for name, array in arrays.items()}


def _converted(name: str, array: np.ndarray[Any, Any], dtype: np.dtype[Any] | None) -> Any:
    """Floats may be rounded. No other conversion may change a value."""
    import numpy as np

    if dtype is None or array.dtype == dtype:
        return array
    complaint = f"the input {name!r} takes {dtype.name}, which cannot hold its {array.dtype.name}"
    is_number = array.dtype.kind in "biufc" or np.can_cast(array.dtype, float)
    if not is_number or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise InputError(f"{complaint} values")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if dtype.kind in "biu":
            is_lost = converted != array
        else:
            is_lost = np.isfinite(converted) != np.isfinite(array)
    if is_lost.any():
        raise InputError(f"{complaint} value {array[is_lost].flat[0]}")
    return converted
