"""Tables as people save them, read into a DataFrame of numbers and categories."""

from outlast.files.tables.sheets import SUFFIXES
from outlast.files.tables.table import Table

__all__ = ["SUFFIXES", "Table"]
