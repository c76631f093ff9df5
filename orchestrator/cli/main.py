"""`tokenstorm COMMAND ...`. Commands are imported only when run, so that `--help` is instant."""

import argparse
import os
import signal
import sys
from importlib import import_module

from orchestrator.console import say
from orchestrator.errors import Exit, TokenstormError

_EXAMPLES = """examples:
  tokenstorm demo
  tokenstorm run target.url=localhost:8000 load.rate=20 load.duration=60
  tokenstorm run conf/chat.yaml dataset.path=prompts.jsonl --dry-run

exit codes: 0 fine, 1 a bug of ours, 2 bad input, 3 SLO missed or a regression,
4 measurement invalid, 5 target unreachable or nothing succeeded, 130 interrupted"""
_SCENARIO = "[SCENARIO.yaml] [key=value ...]"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tokenstorm",
        description="How much load can this LLM deployment take, and how slow does it get?",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, usage: str) -> argparse.ArgumentParser:
        usage = f"tokenstorm {name} {usage}"
        return commands.add_parser(name, help=summary, description=summary, usage=usage)

    for name, summary, usage in (
        ("demo", "a short run against the built-in simulator", "[key=value ...]"),
        ("run", "one run", _SCENARIO),
    ):
        sub = command(name, summary, f"{usage} [--dry-run]")
        sub.add_argument("settings", nargs="*", metavar="key=value", help="see docs/scenario.md")
        sub.add_argument("--dry-run", action="store_true", help="show what would be sent, and stop")

    sub = command("report", "rebuild a result from its shards", "DIR [slo.key=value ...]")
    sub.add_argument("dir", metavar="DIR", help="a result's folder or URI")
    sub.add_argument("settings", nargs="*", metavar="slo.key=value", help="another SLO to judge by")

    commands.add_parser("simulate", help="serve the simulator", add_help=False)
    return parser


def _dispatch(arguments: list[str]) -> int:
    parser = _parser()
    if arguments[:1] == ["simulate"]:  # its options are its own
        return int(import_module("orchestrator.cli.simulate").simulate(arguments[1:]))
    options, rest = parser.parse_known_args(arguments)
    if rest and (any(word.startswith("-") for word in rest) or "settings" not in options):
        flags = " ".join(word.partition("=")[0] for word in rest if word.startswith("-"))
        parser.error(f"unknown {flags or 'arguments'}; scenario keys are given like load.rate=20")
    if rest:  # argparse stops collecting them at a flag
        options.settings += rest
    if options.version:
        print(import_module("importlib.metadata").version("tokenstorm"))
    elif options.command is None:
        parser.print_help()
    else:
        return int(getattr(import_module("orchestrator.cli.commands"), options.command)(options))
    return Exit.OK


def main() -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", lambda **_: None)(errors="replace")
    try:
        return _dispatch(sys.argv[1:])
    except TokenstormError as error:
        say(f"error: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        say("Interrupted.")
        return Exit.INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.INTERRUPTED
    except ModuleNotFoundError as error:
        say(
            f"error: the package {error.name} is not installed. Install tokenstorm with its "
            "dependencies, or give `ray job submit` the flag --runtime-env conf/runtime-env.yaml."
        )
        return Exit.BAD_INPUT
