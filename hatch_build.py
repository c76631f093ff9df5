"""Puts the compiled transport into the wheel, where it can be compiled."""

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
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}
            build_data["force_include"][str(library)] = str(library.relative_to(self.root))
