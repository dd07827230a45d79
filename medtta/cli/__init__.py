"""The command line: parse, call the library, print."""

SOME_CASES_FAILED = 1
UNUSABLE_INPUT = 2
