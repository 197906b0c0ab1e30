"""The error of a call that the device had already begun."""

from vkcore.errors import VkcoreError


class Fault(VkcoreError):
    """A shader reported an error, or the driver refused one of a long call's later pieces."""

    def __init__(self, message: str, wrote_state: bool) -> None:
        super().__init__(message)
        self.wrote_state = wrote_state
