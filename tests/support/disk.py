"""A disk that can stall, fail, fill up or turn read-only, and lose all that was not synced."""

import contextlib
import subprocess
from pathlib import Path

# The rules that refuse more than syncs, and how the system words each one's error.
OUTAGES = {
    "full": "No space left on device",
    "read_only": "Read-only file system",
    "down": "Input/output error",
}


def compile_shim(directory, name="disk"):
    library = directory / f"{name}.so"
    source = Path(__file__).with_name(f"{name}.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", library, source, "-ldl"], check=True
    )
    return library


class Disk:
    def __init__(self, shim, control):
        self.control = control
        (control / "inodes").mkdir(parents=True)
        (control / "armed").write_bytes(b"\0")
        self.env = {"LD_PRELOAD": str(shim), "DISK_CONTROL": str(control)}

    def set(self, rule, part_of_path):
        """For syncs there are `stall`, `fail`, `record`, and `skip`, which leaves one unrecorded.

        `full` refuses writes to files and new directories, `read_only` every change, and `down`
        also opening, listing and `stat`.
        """
        if rule in OUTAGES:
            # In place, since the server has this byte mapped.
            with open(self.control / "armed", "r+b") as armed:
                armed.write(b"\1")
        (self.control / "next").write_text(part_of_path)
        (self.control / "next").rename(self.control / rule)

    @contextlib.contextmanager
    def during(self, rule, part_of_path):
        self.set(rule, part_of_path)
        try:
            yield
        finally:
            (self.control / rule).unlink()

    def after_power_loss(self, source, target):
        """Makes `target` what would be left of `source`, going by the recorded syncs.

        A name survives if its directory was synced with it there, and a file's contents only if
        the file was synced too.
        """
        dirs, sizes = {}, {}
        for line in (self.control / "journal").read_text().split("\n")[:-1]:
            kind, subject, *rest = line.replace(" (deleted)", "").split(" ")
            if kind == "dir":
                dirs[subject] = dict(entry.rsplit("=", 1) for entry in rest)
            else:
                sizes[subject] = int(rest[0])

        def restore(old, new):
            new.mkdir()
            for name, inode in dirs.get(str(old), {}).items():
                if inode in sizes:
                    kept = (self.control / "inodes" / inode).read_bytes()
                    (new / name).write_bytes(kept[: sizes[inode]])
                elif inode != "0":
                    (new / name).touch()
                elif name not in (".", ".."):
                    restore(old / name, new / name)

        restore(source, target)
        return target
