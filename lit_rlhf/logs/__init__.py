"""Reads any trainer's log as it lies on disk, into our metric names."""
