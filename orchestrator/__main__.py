import os
import sys

# `python -m` looks in the working folder first, where a user's workers.py would hide ours.
if sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(__file__)):
    del sys.path[0]

from orchestrator.cli.main import main

sys.exit(main())
