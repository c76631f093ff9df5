"""Exit codes, and the errors that a user can put right. Any other exception is a bug of ours."""

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    BUG = 1
    BAD_INPUT = 2
    MISSED = 3
    INVALID = 4
    TARGET_FAILED = 5
    INTERRUPTED = 130  # if several codes apply, the highest is used


class TokenstormError(Exception):
    """Its message names the thing, the place and the way out."""

    exit_code = Exit.INVALID


class InputError(TokenstormError):
    """The scenario, a file or the cluster does not allow the run."""

    exit_code = Exit.BAD_INPUT


class TargetError(TokenstormError):
    """The server under test cannot be reached, refuses us, or did not start."""

    exit_code = Exit.TARGET_FAILED


class KeyRefusedError(TargetError):
    """The server refused our key before any load was sent, which says nothing of its capacity."""


class StorageError(TokenstormError):
    """The run folder cannot be read or written."""
