"""Reads the records of data files, in the forms in which people save them."""

from tpuframe.data.records.reader import read_records
from tpuframe.data.records.record import BadRecords, Record

__all__ = ["BadRecords", "Record", "read_records"]
