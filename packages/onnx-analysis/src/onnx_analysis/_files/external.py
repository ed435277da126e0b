"""Where the data of an external tensor lies, and whether it may be read from there."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

# Protobuf's limit. A larger model must keep its weights in other files.
MAX_FILE_BYTES = 2**31 - 1


class Damage(NamedTuple):
    """Why a tensor's data cannot be read, with the code of the finding."""

    code: str
    message: str


class ExternalData(NamedTuple):
    """A part of a file, whose `location` is relative to the model's folder."""

    location: str
    offset: int
    length: int | None

    def damage(self, folder: Path, linked_folder: Path | None, nbytes: int) -> Damage | None:
        """What is wrong with the file, which should hold `nbytes` here.

        `linked_folder` is the real folder of a model that is a symbolic link. Hugging Face's cache
        links a model and its weights into one other folder.
        """
        location, path = self.location, folder / self.location
        allowed = [folder.resolve(), linked_folder]
        if (
            "\0" in location
            or Path(location).is_absolute()
            or not any(each and path.resolve().is_relative_to(each) for each in allowed)
        ):
            return Damage("external-data-outside", f"{location!r} is outside the model's folder")
        if not path.is_file():
            return Damage("external-data-missing", f"{location!r} is missing")
        return self.misfit(path.stat().st_size, nbytes)

    def misfit(self, file_size: int, nbytes: int) -> Damage | None:
        """Why a file of this size does not hold `nbytes` here."""
        location, offset, length = self
        if length is not None and length < nbytes:
            message = f"the length given in {location!r} is too short"
            return Damage("external-data-truncated", message)
        if length is not None and length > nbytes:
            return Damage("malformed-tensor", f"the length given in {location!r} is too long")
        if file_size < offset + nbytes:
            message = f"{location!r} is truncated at {file_size:,} bytes"
            return Damage("external-data-truncated", message)
        return None
