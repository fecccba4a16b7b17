"""The one error that this package raises."""


class TapSetError(Exception):
    """Taps that cannot be read, written or trusted. Its text names the cause."""

    exit_code = 2
