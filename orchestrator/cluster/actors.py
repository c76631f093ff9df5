"""Ray's actors behind plain futures, so that no other layer needs Ray."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from orchestrator.cluster.connect import UNNICED, is_embedded

stored: Any = ray.put  # for an argument of many calls: Ray copies it to each node only once
packed: Any = cloudpickle.dumps  # `pickle.dumps` that also takes lambdas and inner functions


class Lost(Exception):
    """An actor has died, or its node has, or it does not answer."""


class Callee(Protocol):
    """An actor, or an object in this process that is called in the same way."""

    def call(self, method: str, *arguments: Any) -> Future[Any]: ...

    def kill(self) -> None: ...


class Actor:
    def __init__(self, kind: type, **options: Any) -> None:
        options["runtime_env"] = None if is_embedded() else {"env_vars": UNNICED}
        self._handle: Any = ray.remote(kind).options(enable_task_events=False, **options).remote()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        pending: Future[Any] = getattr(self._handle, method).remote(*arguments).future()
        return pending

    def kill(self) -> None:
        ray.kill(self._handle)


class InProcess:
    """An object in this process, called as an actor is."""

    def __init__(self, target: object, threads: int = 1) -> None:
        self._target, self._threads = target, ThreadPoolExecutor(threads)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return self._threads.submit(getattr(self._target, method), *arguments)

    def kill(self) -> None:
        self._threads.shutdown(wait=False)


def answer(pending: Future[Any], timeout_s: float) -> Any:
    """A call's result. An exception within the actor is raised as it is."""
    try:
        return pending.result(timeout_s)
    except RayTaskError:
        raise
    except TimeoutError:
        raise Lost(f"did not answer for {timeout_s:g} s") from None
    except RayError as error:
        raise Lost("died, or its node did") from error
