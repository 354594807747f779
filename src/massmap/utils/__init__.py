"""Errors, atomic files, hashing, threads and progress, with no lensing in them."""
