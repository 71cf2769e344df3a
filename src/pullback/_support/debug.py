"""Switches that only the tests set."""

import os

VERIFY = bool(os.environ.get("PULLBACK_TEST_VERIFY"))  # check the loop IR and LLVM IR at each step
