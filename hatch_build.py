"""Puts the compiled transport into the wheel, where it can be compiled."""

import re
import runpy
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileTransport(BuildHookInterface):
    def initialize(self, version, build_data):
        module = runpy.run_path(str(Path(self.root, "workers/transport/build.py")))
        try:
            library = module["build"]()
        except module["BuildError"] as error:
            self.app.display_warning(f"The transport is not compiled: {error}.")
            return
        if version != "editable":
            build_data |= {"pure_python": False, "tag": f"py3-none-{_platform(library)}"}
            build_data["force_include"][str(library)] = str(library.relative_to(self.root))


def _platform(library: Path) -> str:
    """The library links only to libc, so the newest glibc version that it names gives its tag.

    scripts/check-install has auditwheel confirm that. With another libc the tag stays `linux`.
    """
    platform = re.sub(r"[-.]", "_", sysconfig.get_platform())
    if minors := re.findall(rb"GLIBC_2\.(\d+)", library.read_bytes()):
        return platform.replace("linux", f"manylinux_2_{max(17, *map(int, minors))}")
    return platform
