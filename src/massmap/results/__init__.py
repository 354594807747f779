"""The typed results of a study, and their files."""
