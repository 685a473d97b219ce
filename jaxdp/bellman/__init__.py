"""Backups, greedy choice and error bounds, written once against `Process`."""
