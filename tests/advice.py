"""Read the remedies in an error message, so that a test can follow them."""

import ast
import re


def offered_maps(caught):
    """Return the value of `map` from each line of a caught error that begins with one."""
    return [ast.literal_eval(found) for found in re.findall(r"\n  `map=(.*?)`", str(caught.value))]
