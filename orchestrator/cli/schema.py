"""`tokenstorm schema`."""

from argparse import Namespace

from orchestrator.console import show
from orchestrator.errors import Exit
from orchestrator.scenario.json_schema import schema_text


def schema(_: Namespace) -> Exit:
    show(schema_text())
    return Exit.OK
