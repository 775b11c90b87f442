"""How the examples read the text that they train on."""

import codecs
from pathlib import Path


class InputError(Exception):
    """Something that the user can mend, and needs no traceback for."""


def read_text(path: Path) -> str:
    """The same text however an editor saved it: with or without a byte-order mark, and with any line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "UTF-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "UTF-16"
    elif b"\0" in data:
        raise InputError(f"{path} holds zero bytes, so it is not text, or is UTF-16 without a byte-order mark")
    else:
        encoding = "UTF-8"
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(f"line {line} of {path} is not valid {encoding}; save the file as UTF-8") from None
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")
