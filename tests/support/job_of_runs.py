"""A job that makes several runs, and writes down how each went. Its arguments: a plan, and a file."""

import json
import sys
from pathlib import Path

import tokenstorm

outcomes = {}
with tokenstorm.connect():
    for name, settings in json.loads(Path(sys.argv[1]).read_text()).items():
        try:
            outcomes[name] = {"dir": tokenstorm.run(None, *settings).dir}
        except (tokenstorm.InputError, tokenstorm.TargetError) as error:
            outcomes[name] = {"error": str(error)}
Path(sys.argv[2]).write_text(json.dumps(outcomes))
