"""The on-disk format: Zarr arrays, Parquet tables, commits and the DuckDB catalog."""
