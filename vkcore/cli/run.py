"""`vkcore run`."""

from pathlib import Path
from typing import Annotated

import typer

import vkcore
from vkcore.cli.output import printable
from vkcore.cli.parameters import Device, Inputs, MethodName, ProgramPath, check_target, chosen_method


def run(
    path: ProgramPath,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write a .npy, .npz or .safetensors file. Default: print.")
    ] = None,
    device: Device = None,
    method: MethodName = None,
) -> None:
    """Run a .vkp file on inputs from files."""
    import numpy as np

    from vkcore.cli import tensors
    from vkcore.program import arrays, container
    from vkcore.program.binding import is_torch_tensor

    program = chosen_method(container.read(path), method)
    outputs = tensors.named_outputs(program)
    if output:
        check_target(output, path, *tensors.files_in(inputs or []))
        tensors.check_format(output, outputs)
    arguments = tensors.read_arguments(program, inputs or [])
    with vkcore.load(tensors.with_flat_results(program), device) as model:
        results = [
            arrays.from_torch(item) if is_torch_tensor(item) else np.asarray(item) for item in model(**arguments)
        ]
    named = dict(zip(outputs, results, strict=True))
    if output:
        tensors.write_arrays(output, named)
    for name, array in named.items():
        print(printable(f"{name}: {array.dtype}{list(array.shape)}"))
        if not output:
            print(np.array2string(array, threshold=64))
