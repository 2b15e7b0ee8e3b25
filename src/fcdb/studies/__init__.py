"""Studies, which turn rows of data into queries, and declare readouts and result tables.

`fcdb --help` imports this package to reach the studies' own operations, so it imports nothing.
"""

OPERATION_MODULES = (
    "fcdb.studies.forced_completion.operations",
    "fcdb.studies.early_warning.operations",
)
