"""Runs a child's module, with no garbage collection until it has loaded.

Importing torch and transformers makes a great many objects that all stay, so walking them again and
again would only delay the first answer.
"""

import gc
import os
import runpy
import sys


def _import_transformers_without_torch() -> None:
    """The engine needs only its configs and tokenizers. With torch, those take a second longer."""
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    sys.modules["torch"] = None  # type: ignore[assignment]
    import transformers  # noqa: F401 (it looks for torch only once)

    del sys.modules["torch"]


if __name__ == "__main__":
    gc.disable()
    if "engine_process" in sys.argv[1]:
        _import_transformers_without_torch()
    runpy.run_module(sys.argv[1], run_name="__main__")
