"""What a run can report, and the record in which the device reports it."""

from __future__ import annotations

import enum

import numpy as np


class Fault(enum.IntEnum):
    KERNEL_INDEX = 1
    INDEX = 2
    ZERO_DIVISION = 3
    OVERFLOW = 4
    NEGATIVE_POWER = 5
    #: Codes from here up stand for exceptions that kernels raise.
    FIRST_RAISED = 256


#: One for each point. The first fault of a run claims it by setting `code`.
STATUS = np.dtype(
    [("code", "i8"), ("site", "i8"), ("index", "i8"), ("size", "i8"), ("thread", "i8", 3), ("block", "i8", 3)]
)
