"""Running a study: its configuration, design, pipelines, cache, executor and analysis."""
