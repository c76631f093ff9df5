"""Compiles native/*.c into a library beside it. The package's build runs this file too.

The library is plain C and is called through ctypes, so it needs no Python headers and suits every
Python version. Its name holds a digest of its source, so a stale one is never loaded.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

SOURCES = sorted(Path(__file__).with_name("native").glob("*.c"))


class BuildError(Exception):
    """Its text says why there is no compiled transport."""


def library_path() -> Path:
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in SOURCES)).hexdigest()
    return Path(__file__).with_name("native") / f"{platform.machine()}-{digest[:12]}.so"


def build() -> Path:
    if (library := library_path()).exists():
        return library
    if sys.platform != "linux":
        raise BuildError("it is only for Linux")
    compiler = shlex.split(os.environ.get("CC") or "cc")
    partial = library.with_suffix(f".{os.getpid()}.so")  # several clients may compile at once
    command = [
        *compiler,
        "-O2",
        "-shared",
        "-fPIC",
        "-pthread",
        "-o",
        *map(str, [partial, *SOURCES]),
    ]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=120)
        partial.replace(library)
    except FileNotFoundError:
        raise BuildError(f"there is no C compiler ({compiler[0]})") from None
    except (OSError, subprocess.SubprocessError) as error:
        told = str(getattr(error, "stderr", None) or error).strip().splitlines()[0]
        raise BuildError(f"{compiler[0]} failed: {told[:200]}") from None
    return library
