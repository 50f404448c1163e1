"""Reading the text that `finetune.py` trains on."""

from pathlib import Path
from pydoc_data.topics import topics

MAX_BYTES = 256 * 2**20
"""The example tokenises the whole text in memory."""


def language_reference():
    return "\n".join(dict.fromkeys(topics.values()))


def read_text(path):
    """Read UTF-8, with or without a byte order mark, and with any line ends."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)  # A pipe or a device has no size to check first.
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8. Save it as UTF-8") from None
    if len(text.encode()) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Pass a part of it")
    if "\0" in text:
        raise ValueError(f"{path} is binary, or UTF-16 without a byte order mark. Save it as UTF-8")
    return text
