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
  tokenstorm search target.url=localhost:8000 slo.ttft_ms=500 slo.tpot_ms=50
  tokenstorm run conf/chat.yaml dataset.path=prompts.jsonl --dry-run

exit codes: 0 fine, 1 a bug of ours, 2 bad input, 3 SLO missed or a regression,
4 measurement invalid, 5 target unreachable or nothing succeeded, 130 interrupted"""
_SCENARIO = "[SCENARIO.yaml] [key=value ...]"


def _share(text: str) -> float:
    try:
        if 0 <= (share := float(text.removesuffix("%")) / (100 if "%" in text else 1)) < 1:
            return share
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("must be a share below 1, like 0.05 or 5%")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number of at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tokenstorm",
        description="How much load can this LLM deployment take, and how slow does it get?",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, module: str, summary: str, usage: str) -> argparse.ArgumentParser:
        usage = f"tokenstorm {name} {usage}"
        made = commands.add_parser(name, help=summary, description=summary, usage=usage)
        made.set_defaults(module=f"orchestrator.cli.{module}")
        return made

    for name, summary, usage in (
        ("demo", "a short run against the built-in simulator", "[key=value ...]"),
        ("run", "one run", _SCENARIO),
        ("sweep", "a grid of runs", _SCENARIO),
        ("search", "the highest load that meets the SLO", _SCENARIO),
    ):
        sub = command(name, "loads", summary, f"{usage} [--dry-run]")
        sub.add_argument("settings", nargs="*", metavar="key=value", help="see docs/scenario.md")
        sub.add_argument("--dry-run", action="store_true", help="show what would be sent, and stop")

    sub = command(
        "report", "results", "rebuild a result from its shards", "DIR [slo.key=value ...]"
    )
    sub.add_argument("dir", metavar="DIR", help="a result's folder or URI")
    sub.add_argument("settings", nargs="*", metavar="slo.key=value", help="another SLO to judge by")

    compare = command(
        "compare", "results", "two results side by side, as a gate", "BASE NEW [options]"
    )
    compare.add_argument("base", metavar="BASE", help="one result, or a folder of earlier ones")
    compare.add_argument("new", metavar="NEW", help="the result to judge")
    compare.add_argument("--markdown", metavar="FILE", help="also write Markdown; - for stdout")
    compare.add_argument(
        "--output", metavar="DIR", help="for report.html (default: NEW/comparison)"
    )
    history = command("history", "results", "many results over time", "DIR [options]")
    history.add_argument("dir", metavar="DIR", help="a folder of results")
    for sub in (compare, history):
        sub.add_argument(
            "--tolerance",
            type=_share,
            default=0.05,
            help="the least change that counts (default: 5%%)",
        )
        sub.add_argument(
            "--last",
            type=_count,
            default=7,
            metavar="N",
            help="earlier results in a baseline (default: 7)",
        )

    # These two parse their own options.
    commands.add_parser("simulate", help="serve the simulator")
    commands.add_parser("bench-serve", help="run with the flags of `vllm bench serve`")
    return parser


def _dispatch(arguments: list[str]) -> int:
    parser = _parser()
    if arguments[:1] == ["simulate"]:
        return int(import_module("orchestrator.cli.simulate").simulate(arguments[1:]))
    if arguments[:1] == ["bench-serve"]:
        parsed = import_module("orchestrator.peers.vllm_flags").parse(arguments[1:])
        return int(import_module("orchestrator.cli.peers").bench_serve(*parsed))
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
        return int(getattr(import_module(options.module), options.command)(options))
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
