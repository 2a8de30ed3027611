"""A store's server, started by one of the project's own scripts."""

import subprocess

from support.markdown import ROOT
from support.waiting import eventually, free_ports


class Emulator:
    """A subclass gives `ready`, which the script prints once it takes requests, and `command()`."""

    scripts = ROOT / "scripts"

    def __init__(self, directory):
        self.directory = directory
        [self.port] = free_ports(1)

    def start(self):
        with open(self.directory / "output", "w") as output:
            self.process = subprocess.Popen(self.command(), stdout=output, stderr=output)
        eventually(self.is_ready, 300)

    def is_ready(self):
        output = (self.directory / "output").read_text()
        assert self.process.poll() is None, output
        return self.ready in output

    def stop(self):
        self.process.kill()
        self.process.wait()
