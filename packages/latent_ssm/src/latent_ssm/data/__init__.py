"""Recordings: their description, storage and splits. Nothing here imports torch."""
