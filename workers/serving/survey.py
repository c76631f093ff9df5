"""What a node has for an engine: its program, its packages, its parser's opinion, and the weights."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from workers.serving.weights import Wanted, Weights, is_path
from workers.transport.fetch import in_thread

_IMPORT_S, _QUICK_S = 90, 20
Env = dict[str, str]


class Asked(Struct, frozen=True):
    engine: str | None  # None for a program that we know nothing about
    commands: list[list[str]]  # all of one program
    modules: list[str] = []  # that its Python must have
    weights: Wanted | None = None


class Survey(Struct):
    path: str | None = None  # of the program; None if there is none
    python: str | None = None  # that runs it, if we can tell
    versions: dict[str, str | None] = {}  # None for a module that is missing
    errors: list[str | None] | None = None  # for each command, if the parser could be asked
    no_parser: str | None = None  # and else why not
    negations: list[str] = []  # the parser's flags that begin with --no-
    weights: Weights | None = None


def survey(asked: Asked, env: Env) -> Survey:
    """`env` is the one that the program would get. Relative paths begin at the working folder."""
    program = asked.commands[0][0].replace("{python}", sys.executable)
    found = Survey(shutil.which(program, path=env.get("PATH")))
    if found.path and asked.modules:
        found.python, found.versions = _python_of(found.path, asked.modules, env)
    is_real = bool(asked.engine and found.versions.get(asked.engine))
    weighing = asked.weights and in_thread(_weights, asked.weights, env, is_real)
    if found.path and asked.engine == "llamacpp":
        _ask_llamacpp(found, asked.commands, env)
    elif found.python and is_real:
        told = _ask_python(found.python, [], asked.commands, env, _IMPORT_S)
        found.errors, found.no_parser = told.errors, told.no_parser
        found.negations = told.negations
    found.weights = weighing.result() if weighing else None
    return found


def _python_of(path: str, modules: list[str], env: Env) -> tuple[str | None, dict[str, str | None]]:
    """The one that its first line names. A shell script may run any, or a container."""
    words: list[str] = []
    with suppress(OSError), open(path, "rb") as file:
        line = file.readline(1000).decode(errors="replace")
        words = line[2:].split() if line.startswith("#!") else []
    named = [word for word in [path, *words] if Path(word).name.startswith("python")]
    python = shutil.which(named[0] if named else Path(path).with_name("python"), path=env["PATH"])
    versions = _ask_python(python, modules, [], env, _QUICK_S).versions if python else {}
    is_its_own = versions and (named or versions[modules[0]])
    return (python, versions) if is_its_own else (None, {})


def _ask_python(
    python: str, modules: list[str], commands: list[list[str]], env: Env, most_s: float
) -> Survey:
    asked = json.dumps({"modules": modules, "commands": commands})
    script = str(Path(__file__).with_name("own_parser.py"))
    is_json, last = _last_line([python, script], env, most_s, asked)
    return msgspec.json.decode(last, type=Survey) if is_json else Survey(no_parser=last)


def _ask_llamacpp(found: Survey, commands: list[list[str]], env: Env) -> None:
    """It reads its arguments in order, and exits at --version."""
    found.errors, usage = [], _run([found.path or "", "--help"], env, _QUICK_S)[1]
    found.negations = re.findall(r"--no-[\w-]+", usage)
    for command in commands:
        status, said = _run([found.path or "", *command[1:], "--version"], env, _QUICK_S)
        lines = said.splitlines()
        errors = [line.removeprefix("error: ") for line in lines if line.startswith("error")]
        if status is None or (status and not errors):
            found.errors, found.no_parser = None, "".join(lines[-1:])
            return
        found.errors.append(errors[0] if status else None)
        for line in (line for line in lines if line.startswith("version: ")):
            found.versions["llama.cpp"] = line.removeprefix("version: ")


def _weights(wanted: Wanted, env: Env, is_real: bool) -> Weights:
    """A wrapper may show the engine other files than ours, and has its own way to the Hub."""
    if "://" in wanted.model or any("USE_MODELSCOPE" in name for name in env):
        return Weights(unchecked="they come from neither a folder nor the Hugging Face Hub")
    if not Path(wanted.model).exists():
        if is_path(wanted.model) and (is_real or wanted.model.endswith(".gguf")):
            return Weights(
                problem=f"there is no {wanted.model}. Copy it to this node, or change serve.model."
            )
        if not is_real:
            return Weights(unchecked="we cannot tell where this engine would look for them")
    own = env | {"PYTHONPATH": ":".join(sys.path)}
    command = [sys.executable, "-P", "-m", "workers.serving.weights"]
    is_json, last = _last_line([*command, msgspec.json.encode(wanted).decode()], own, _QUICK_S)
    return msgspec.json.decode(last, type=Weights) if is_json else Weights(unchecked=last)


def _last_line(command: list[str], env: Env, most_s: float, given: str = "") -> tuple[bool, str]:
    """Of one of our scripts, and whether that line is its answer in JSON or says why it failed."""
    status, said = _run(command, env, most_s, given)
    last = said.rstrip().rpartition("\n")[2]
    return status == 0 and last[:1] == "{", last


def _run(command: list[str], env: Env, most_s: float, given: str = "") -> tuple[int | None, str]:
    """Its exit status, and its errors followed by its output."""
    try:
        done = subprocess.run(
            command, input=given, env=env, capture_output=True, errors="replace", timeout=most_s
        )
    except subprocess.TimeoutExpired:
        return None, f"it took over {most_s:g} s"
    except OSError as error:
        return None, str(error)
    return done.returncode, done.stderr + ("" if done.returncode else done.stdout)
