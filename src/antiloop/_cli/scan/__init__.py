"""`antiloop scan`: try the detector on logs."""

from antiloop._cli.scan.command import add_arguments, run

__all__ = ["add_arguments", "run"]
