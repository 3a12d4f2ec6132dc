"""The one error that users catch."""


class PrunusError(Exception):
    """Something that the user can put right. The message names the cause and the way out."""
