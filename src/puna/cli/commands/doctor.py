import click

import puna
from puna.cli.tables import size, write_fields


@click.command()
def doctor() -> None:
    """Describe this machine, and check that kernels run on it."""
    from puna.system import available_memory, usable_cores
    from puna.workshop.bench import machine

    write_fields(
        {
            "puna": f"{puna.__version__} ({machine.software()})",
            "Processor": machine.processor_name(),
            "Threads": usable_cores(),
            "Memory": f"{size(available_memory())} available",
            **machine.folders(),
        }
    )
    write_fields({"Target": machine.targets()})
    machine.check_kernels()
    write_fields({"Kernels": "compile, run and agree with the reference"})
    for fields in machine.gpus():
        write_fields(fields)
