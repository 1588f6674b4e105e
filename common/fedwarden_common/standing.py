"""A client's standing and its reason code, which are all that the client learns of detection."""

from enum import StrEnum


class Standing(StrEnum):
    """Determines whether a client receives models, and whether its updates are aggregated."""

    TRUSTED = "trusted"  # aggregated
    SUSPECT = "suspect"  # aggregated only after analysis approves the update
    BANNED = "banned"  # trains and is analysed, but is not aggregated
    DISCONNECTED = "disconnected"  # gets no model


EXCLUDED_STANDINGS = (Standing.BANNED, Standing.DISCONNECTED)


class ReasonCode(StrEnum):
    """The reason for a standing. It is coarse because detail would help an adaptive attacker."""

    NONE = "none"
    NEWCOMER = "newcomer"
    VALIDATION = "validation"  # the outputs of the client's model on the validation data
    GEOMETRY = "geometry"  # the norm or direction of its updates
    UNANALYSABLE = "unanalysable"
    OPERATOR = "operator"
