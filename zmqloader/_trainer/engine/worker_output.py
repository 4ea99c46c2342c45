"""Shows what the workers on pools, and spawned workers, have printed, warned of and logged."""


class WorkerOutput:
    """Shows the Output messages of one loader's workers."""

    def show(self, data: bytes) -> None:
        """Show the data of one message. The background thread may call this."""

    def end_epoch(self) -> None:
        """Say how much has been left out, if anything."""
