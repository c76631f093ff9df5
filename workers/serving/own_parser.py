"""Asks an engine's Python what is installed, and whether the engine's own parser takes a command.

Run as a script by that Python, which has none of our packages. It starts no engine and loads no model.
In, on stdin: {"modules": [...], "commands": [[...], ...]}. Out, as the last line of stdout: each
module's version or null; each command's error or null; the parser's --no- flags; and why the parser
could not be had, if so.
"""

import argparse
import importlib
import io
import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from importlib import metadata, util

Parse = Callable[[list[str]], object]
_DISTRIBUTIONS = {"mooncake": "mooncake-transfer-engine", "sglang_router": "sglang-router"}


def _vllm() -> tuple[argparse.ArgumentParser, Parse]:
    platforms = importlib.import_module("vllm.platforms")
    if platforms.current_platform.is_unspecified():  # its parser needs one, and here is no GPU
        cpu = importlib.import_module("vllm.platforms.cpu").CpuPlatform()
        vars(platforms)["current_platform"] = cpu
    command = importlib.import_module("vllm.entrypoints.cli.serve").ServeSubcommand()
    parser = importlib.import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
    own = command.subparser_init(parser.add_subparsers(dest="subparser"))
    return own, lambda words: command.validate(parser.parse_args(words[1:]))


def _sglang() -> tuple[argparse.ArgumentParser, Parse]:
    with suppress(ImportError):  # a plugin may add choices
        importlib.import_module("sglang.srt.plugins").load_plugins()
    parser = argparse.ArgumentParser()
    parser.add_argument("--model-type")  # which `sglang serve` takes out first
    importlib.import_module("sglang.srt.server_args").ServerArgs.add_cli_args(parser)
    return parser, lambda words: parser.parse_args(words[2:])


def _version(module: str) -> "str | None":
    if util.find_spec(module) is None:
        return None
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(_DISTRIBUTIONS.get(module, module))
    return "of unknown version"


def _error(parse: Parse, command: list[str]) -> "str | None":
    try:
        with redirect_stderr(said := io.StringIO()):
            parse(command)
    except SystemExit:
        return said.getvalue().rpartition("error: ")[2].strip()
    except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
        return str(error)
    return None


def main() -> None:
    asked = json.load(sys.stdin)
    told: dict[str, object] = {"versions": {name: _version(name) for name in asked["modules"]}}
    if commands := asked["commands"]:
        try:
            parser, parse = {"vllm": _vllm, "sglang": _sglang}[commands[0][0]]()
            told["negations"] = [f for f in parser._option_string_actions if f.startswith("--no-")]
            told["errors"] = [_error(parse, command) for command in commands]
        except Exception as error:  # another release may keep its parser elsewhere
            told["no_parser"] = f"{type(error).__name__}: {error}"
    print("\n" + json.dumps(told), flush=True)
    os._exit(0)  # an engine takes seconds to unload


if __name__ == "__main__":
    sys.path.remove(os.path.dirname(os.path.realpath(__file__)))
    main()
