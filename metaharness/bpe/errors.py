"""The package's one public error."""


class BpeError(ValueError):
    """Something was refused, and all is as it was. The message tells an agent or a person why."""


class BadReply(BpeError):
    """A consolidator gave no reply that could be applied."""
