"""The endings of tables' file names. They stand apart so that other data is read without pandas."""

SPACED = (".txt", ".data")  # In these, spaces may separate the cells.
PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLES = (".csv", ".tsv", ".tab", *SPACED, *PARQUET, *WORKBOOKS)
