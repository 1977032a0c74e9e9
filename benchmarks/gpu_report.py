"""The GPU command's last words: short enough to paste into a bug report."""

import logging
import platform
import subprocess
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch

LINE = 200  # characters; a compiler's error can fill pages, and the full one is printed earlier


class Report(logging.Handler):
    """As a handler of lensq's log, it also notes every part that an engine fell back for."""

    def __init__(self, device: str) -> None:
        super().__init__(logging.WARNING)
        self.device, self.passed = device, 0
        self.figures, self.problems, self.left_out = list[str](), list[str](), list[str]()

    def emit(self, record: logging.LogRecord) -> None:
        print(message := record.getMessage(), flush=True)
        if "falls back" in message and message not in self.problems:
            self.problems.append(message)

    def text(self, seconds: float) -> str:
        lines = [_hardware(self.device), _software(), *self.figures]
        lines += [f"PROBLEM {' '.join(problem.split())}"[:LINE] for problem in self.problems]
        if self.left_out:
            lines.append(f"not run, for lack of time: --families {' '.join(self.left_out)}")
        lines.append(f"{self.passed} checks passed, {len(self.problems)} problems, {seconds:.0f} s")
        return "\n".join(["To report a bug, paste this:", "```", *lines, "```"])


def _hardware(device: str) -> str:
    if device == "cpu":
        return "a CPU, so no figure here is a GPU's"
    card = torch.cuda.get_device_properties(device)
    driver = _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return (
        f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.1f} GiB, "
        f"driver {driver}, CUDA {torch.version.cuda}"
    )


def _software() -> str:
    commit = _first_line("git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty")
    versions = [f"lensq {commit}", f"Python {platform.python_version()}"]
    for name in ("torch", "triton", "transformers"):
        with suppress(ImportError):
            versions.append(f"{name} {import_module(name).__version__}")
    return ", ".join(versions)


def _first_line(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        return subprocess.run(
            command, capture_output=True, text=True, timeout=20, check=True
        ).stdout.splitlines()[0]
    return "unknown"
