"""The schema of a study file, and its reader."""
