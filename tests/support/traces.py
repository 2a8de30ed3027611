"""Finding a value in the raw bytes of a table's files.

Lance compresses strings from 32 KiB a page, which would hide them. So keep such tables small, and
check that a value is found before checking that it is gone.
"""

import contextlib

# A text index spells the common ASCII letters in a code of its own, so this word has none.
SECRET = "ψηφιδωτο"


def spellings(value):
    """A text index has its words in a trie, which stores the bytes that only one word has in
    reverse, each beside a byte of state. The first and the last are stored otherwise."""
    if isinstance(value, bytes):
        return [value]
    plain = value.encode()
    return [plain, b"\xc0".join(bytes([byte]) for byte in plain[-2:1:-1])]


def traces(server, value=SECRET, table="t"):
    """The paths within the table of the files that have this word, or these bytes."""
    root, found = server.path(table), []
    for file in root.rglob("*"):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            content = file.read_bytes()
            if any(spelling in content for spelling in spellings(value)):
                found.append(str(file.relative_to(root)))
    return sorted(found)


def places(server, value=SECRET, table="t"):
    """The table's top directories in which there are traces."""
    return {path.partition("/")[0] for path in traces(server, value, table)}
