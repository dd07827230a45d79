"""The one error that users are meant to see."""


class InputError(ValueError):
    """Input that medtta cannot use. The message names the input, the cause and the remedy."""
