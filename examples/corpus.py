"""Reading the text that `finetune.py` trains on."""

import codecs
from pathlib import Path
from pydoc_data.topics import topics

MAX_BYTES = 256 * 2**20
"""The example tokenises the whole text in memory."""

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def language_reference():
    return "\n".join(dict.fromkeys(topics.values()))


def read_text(path):
    """UTF-8, or UTF-16 or UTF-32 with a byte order mark, with any line ends."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Pass a part of it")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is binary, or UTF-16 without a byte order mark. Save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
