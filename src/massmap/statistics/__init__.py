"""Maps to data vectors; `registry` names the statistics."""
