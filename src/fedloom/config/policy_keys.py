"""The permissions that a request can need from a site's policy."""

from enum import StrEnum


class PolicyKey(StrEnum):
    """Each value but the first is a setting in policy.toml."""

    TAKE_PART = "take_part"  # given by joining a job that the policy accepts
    LABEL_COUNTS = "label_counts"
    HEAD_SUMS = "head_sums"
    DUPLICATE_COUNTS = "duplicate_counts"
