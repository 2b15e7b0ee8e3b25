"""What users can ask of a database or an experiment. A module holds one verb or a few related ones.

Importing this package imports all its modules, so a new file needs to be listed nowhere. They are
loaded by `fcdb --help` too, and so import large libraries only inside their functions.
The same holds for the modules in which studies declare their own operations.
"""

from importlib import import_module
from pkgutil import iter_modules

from fcdb.studies import OPERATION_MODULES

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
for _name in OPERATION_MODULES:
    import_module(_name)
