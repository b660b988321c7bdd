"""Sweeps: from a sweep file to a folder of records, on local processes or on a cluster."""
