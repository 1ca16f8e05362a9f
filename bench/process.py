"""Starts a worker and talks to it."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from files import ROOT, Files
from systems import ALLOCATORS, COMPILER_CACHES, System


class CannotTrainError(Exception):
    """The system failed on the workload, or computed something else than PyTorch."""


@dataclass(frozen=True)
class Turn:
    losses: list[float]  # Of the steps that were asked for by number.
    times: list[float]  # Of all steps, in milliseconds.
    peak_megabytes: float

    @property
    def milliseconds(self) -> float:
        return statistics.median(self.times)


class Worker:
    """Between its turns the process is stopped, so that its idle threads cannot spin."""

    def __init__(
        self,
        system: System,
        files: Files,
        threads: int,
        allocator: str = "default",
        allow_dropout: bool = True,
    ) -> None:
        python = ROOT / ".env" / system.environment / "bin" / "python"
        command = [python, Path(__file__).with_name("worker.py"), system.module, files.workload]
        command += ["--threads", str(threads), "--precision", system.precision]
        command += ["--dropout"] if allow_dropout and files.facts().dropout else []
        with (files.folder / f"{system.module}.log").open("w") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=COMPILER_CACHES | os.environ | ALLOCATORS[allocator],
                process_group=0,
            )
        self.opening_milliseconds: float = self._receive()["opening_milliseconds"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def begin_turn(self, steps: int, seconds: float = 0) -> None:
        self._signal(signal.SIGCONT)
        print(
            json.dumps({"steps": steps, "seconds": seconds}), file=self._process.stdin, flush=True
        )

    def finish_turn(self) -> Turn:
        return Turn(**self._receive())

    def take_turn(self, steps: int, seconds: float = 0) -> Turn:
        """Takes at least `steps` steps, and goes on for at least `seconds`."""
        self.begin_turn(steps, seconds)
        return self.finish_turn()

    def close(self) -> None:
        if self._process.returncode is None:
            self._signal(signal.SIGKILL)
            self._process.communicate()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _receive(self) -> dict[str, Any]:
        line = self._process.stdout.readline()
        answer = json.loads(line) if line else {"error": f"exit status {self._process.wait()}"}
        if "error" in answer:
            self.close()
            raise CannotTrainError(" ".join(answer["error"].split()))
        self._signal(signal.SIGSTOP)
        return answer
