"""Errors that are a user's to mend, though Python's own of their type are not."""


class UnknownOptionError(TypeError):
    """A name that is neither an option nor a config field."""
