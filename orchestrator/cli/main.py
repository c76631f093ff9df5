"""`tokenstorm COMMAND ...`. Commands are imported only when run, so that `--help` is instant."""

import argparse
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

from orchestrator.console import say, waiting
from orchestrator.errors import Exit, TokenstormError
from orchestrator.run.signals import ending_signals

_EXAMPLES = """examples:
  tokenstorm demo
  tokenstorm run target.url=localhost:8000 load.rate=20 load.duration=60
  tokenstorm search target.url=localhost:8000 slo.ttft_ms=500 slo.tpot_ms=50
  tokenstorm calibrate target.url=localhost:8000 output.dir=runs/twin
  tokenstorm search twin.path=runs/twin slo.ttft_ms=500 search.over=replicas search.demand=200
  tokenstorm run conf/chat.yaml dataset.path=prompts.jsonl --dry-run

exit codes: 0 fine, 1 a bug of ours, 2 bad input, 3 SLO missed or a regression,
4 invalid or inconclusive, 5 target unreachable or nothing succeeded, 130 interrupted"""
_JUNIT = "also write the run's verdicts as JUnit XML"
_SCENARIO = "[SCENARIO.yaml] [key=value ...]"
_AddCommand = Callable[[str, str, str, str], argparse.ArgumentParser]


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%")) / (100 if "%" in text else 1)) < 1:
            return share
    raise argparse.ArgumentTypeError("must be a share below 1, like 0.05 or 5%")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number of at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tokenstorm",
        description="How much load can this LLM deployment take, why is it slow, and what would a change do?",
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
        ("calibrate", "probe a server, to predict from its twin", _SCENARIO),
    ):
        sub = command(name, "loads", summary, f"{usage} [--dry-run]")
        sub.add_argument("settings", nargs="*", metavar="key=value", help="see docs/scenario.md")
        sub.add_argument("--dry-run", action="store_true", help="show what would be sent, and stop")
        if name == "run":
            sub.add_argument("--junit", metavar="FILE", help=_JUNIT)

    _add_result_commands(command)
    _add_recording_commands(command)
    command("schema", "schema", "print the scenario's JSON Schema, for editors", "")

    # These two parse their own options.
    commands.add_parser("simulate", help="serve the simulator")
    commands.add_parser("bench-serve", help="run with the flags of `vllm bench serve`")
    return parser


def _add_result_commands(command: _AddCommand) -> None:
    sub = command("report", "results", "rebuild a result", "DIR [key=value ...]")
    sub.add_argument("dir", metavar="DIR", help="a result's folder or URI")
    sub.add_argument(
        "settings", nargs="*", metavar="key=value", help="slo.*, telemetry.gpus or its price"
    )
    sub.add_argument("--junit", metavar="FILE", help=_JUNIT)

    compare = command("compare", "results", "two results, as a gate", "BASE NEW [options]")
    add = compare.add_argument
    add("base", metavar="BASE", help="one result, or a folder of earlier ones")
    add("new", metavar="NEW", help="the result to judge")
    add("--markdown", metavar="FILE", help="also write Markdown; - for stdout")
    add("--json", metavar="FILE", help="also write the verdict as JSON; - for stdout")
    add("--junit", metavar="FILE", help="also write JUnit XML; - for stdout")
    add("--output", metavar="DIR", help="for report.html (default: NEW/comparison)")
    history = command("history", "results", "many results over time", "DIR [options]")
    history.add_argument("dir", metavar="DIR", help="a folder of results")
    for add in (compare.add_argument, history.add_argument):
        add(
            "--tolerance",
            type=_share,
            default=0.05,
            help="smallest change that counts (default: 5%%)",
        )
        add("--last", type=_count, default=7, help="results in a baseline (default: 7)")
        add("--noise", type=_share, default=0.03, help="assumed between results (default: 3%%)")
    accept = command("accept", "results", "make a result the gate's new reference", "DIR")
    accept.add_argument("dir", metavar="DIR", help="a result whose change is meant")


def _add_recording_commands(command: _AddCommand) -> None:
    usage = "--upstream URL --port N --output FILE [options]"
    add = command(
        "record", "recording", "pass traffic on, and write a trace with no text", usage
    ).add_argument
    add("--upstream", metavar="URL", required=True, help="the server to pass requests to")
    add("--port", metavar="N", type=int, required=True, help="to listen on; 0 picks a free one")
    add("--output", metavar="FILE", required=True, help="the trace, which must not exist yet")
    add("--host", default="127.0.0.1", help="to listen on (default: %(default)s)")
    add("--tokenizer", metavar="NAME", help="a folder or a hub name, for answers with no usage")
    usage = "FILE OUTPUT [key=value ...]"
    add = command("anonymize", "recording", "turn a dataset into such a trace", usage).add_argument
    add("file", metavar="FILE", help="anything that dataset.path reads")
    add("output", metavar="OUTPUT", help="the trace, which must not exist yet")
    add("settings", nargs="*", metavar="key=value", help="dataset.*, tokenizer.* or target.api")


def _unknown(flags: list[str]) -> str:
    key_for_flag = import_module("orchestrator.scenario.suggestions").key_for_flag
    meant = [f" For {flag}, write {key}=VALUE." for flag in flags if (key := key_for_flag(flag))]
    unknown = " ".join(flags) or "arguments"
    return f"unknown {unknown}; scenario keys are given like load.rate=20.{''.join(meant)}"


def _dispatch(arguments: list[str]) -> int:
    parser = _parser()
    if arguments[:1] == ["simulate"]:
        return int(import_module("orchestrator.cli.simulate").simulate(arguments[1:]))
    if arguments[:1] == ["bench-serve"]:
        parsed = import_module("orchestrator.compat.vllm_flags").parse(arguments[1:])
        return int(import_module("orchestrator.cli.compat").bench_serve(*parsed))
    options, rest = parser.parse_known_args(arguments)
    if rest and (any(word.startswith("-") for word in rest) or "settings" not in options):
        parser.error(_unknown([word.partition("=")[0] for word in rest if word.startswith("-")]))
    if rest:  # argparse leaves out the settings that follow a flag
        options.settings += rest
    if options.version:
        print(import_module("importlib.metadata").version("tokenstorm"))
    elif options.command is None:
        parser.print_help()
    else:
        with waiting("Loading tokenstorm"):
            module = import_module(options.module)
        return int(getattr(module, options.command)(options))
    return Exit.OK


def main() -> int:
    for number in ending_signals():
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
    except ModuleNotFoundError as error:
        say(
            f"error: the package {error.name} is not installed. Install tokenstorm with its "
            "dependencies, or give `ray job submit` the flag --runtime-env conf/runtime-env.yaml."
        )
        return Exit.BAD_INPUT
