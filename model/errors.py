"""Errors that end a command with a message and an exit code, never a traceback."""


class TapgateError(Exception):
    """An expected failure. Its text names the cause."""

    exit_code = 2

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle without `__init__`, whose arguments differ from `args` in some subclasses."""
        return Exception.__new__, (type(self), *self.args), self.__dict__


class BadInput(TapgateError):
    """The input is wrong, or the run is refused."""


class Absent(TapgateError):
    """Something that the run needs is not on this machine."""

    exit_code = 69


class Busy(TapgateError):
    """The GPU is held by another run."""

    exit_code = 75
