"""DuckDB reading through fcdb's own file system, as it does for every remote database."""

import duckdb
import numpy as np
import pandas as pd

from fcdb.store.mounted_files import mount


def test_threads_that_share_a_file_read_the_right_bytes(copy):
    values = np.random.default_rng(0).integers(2**40, size=(100_000, 6))
    rows = pd.DataFrame(values, columns=[*"abcdef"])
    rows.to_parquet(copy.path / "tiny/numbers.parquet", row_group_size=2000)
    with duckdb.connect(config={"threads": 4}) as connection:
        folder = mount(connection, lambda: copy.path)
        statement = f"SELECT sum(a + b + c + d + e + f) FROM '{folder}tiny/numbers.parquet'"
        for _ in range(10):
            assert connection.execute(statement).fetchall() == [(values.sum(),)]
