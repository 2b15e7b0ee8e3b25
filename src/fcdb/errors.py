"""The errors that fcdb raises on purpose. Each message names the cause and the remedy."""


class FcdbError(Exception):
    """Base class of every expected failure."""


class UsageError(FcdbError, ValueError):
    """An argument that cannot be used."""


class NotApplicableError(UsageError):
    """An analysis that this data cannot support."""


class NotFoundError(FcdbError, LookupError):
    """A database, experiment, query or run that does not exist."""


class NotStoredError(NotApplicableError, NotFoundError):
    """A site, layer or readout that the ingest was not asked to store."""


class QuerySetError(FcdbError):
    """A query set that cannot be read, or that holds faulty rows."""


class ModelError(FcdbError):
    """A model that cannot be loaded, or whose states cannot be captured faithfully."""


class NonFiniteError(ModelError):
    """A model produced NaN or infinity."""


class SettingsMismatchError(FcdbError):
    """New data would not be comparable with what an experiment already holds."""


class StoreError(FcdbError):
    """A database that cannot be read or written."""


class DamagedError(StoreError):
    """A committed file is missing or has changed."""


class UnreadableError(StoreError):
    """A file that the system will not give, for its permissions or its disk. It may be whole."""


class ReadOnlyError(StoreError):
    """A database that this user can read but not change."""


class ClusterError(FcdbError):
    """A dask cluster that failed during the work."""


class SqlError(FcdbError):
    """A statement that DuckDB rejects."""
