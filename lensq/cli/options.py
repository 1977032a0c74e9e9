"""The options that several commands have."""

from pathlib import Path
from typing import Annotated, Literal

import typer


def _output_path(name: str) -> Path | None:
    """It takes the text as typed, since a `Path` drops the slash that ends a folder's name."""
    from lensq.data.sinks.formats import sink_for

    if "://" in name:
        raise typer.BadParameter(f"{name} is a URL; -o takes a local file, such as answers.csv")
    if name.rpartition("/")[2] in ("", ".", "..") or Path(name).is_dir():
        raise typer.BadParameter(f"{name} is a folder; -o takes a file, such as answers.csv")
    try:
        sink_for(name)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    return None if name == "-" else Path(name)


ModelOption = Annotated[
    str | None,
    typer.Option(help="A hub name, name@revision or a folder. Default: the first of LENSQ_MODELS."),
]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    typer.Option(help="auto is bfloat16 where the chip has it."),
]
Quantize = Annotated[
    Literal["int8", "fp8"] | None,
    typer.Option(help="int8 on a CPU, fp8 on a GPU. Faster, but it changes some answers."),
]
Device = Annotated[
    str | None,
    typer.Option(help="auto, cpu, cuda:N, cuda:0,cuda:1 or all. Default: LENSQ_DEVICE or auto."),
]
DataDir = Annotated[
    Path | None, typer.Option(help="Where results are kept. Default: ~/.local/share/lensq.")
]
Host = Annotated[str, typer.Option(help="Any address but loopback needs LENSQ_TENANTS.")]
Port = Annotated[int, typer.Option(min=1, max=65535)]
ApiKey = Annotated[str | None, typer.Option(help="The server's key. Default: LENSQ_API_KEY.")]
OutputOption = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        parser=_output_path,
        metavar="FILE",
        help="A .jsonl or a .csv. Default: JSON Lines on standard output.",
    ),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an output that has other answers.")
]
